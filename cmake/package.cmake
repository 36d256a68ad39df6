# cpack makes an archive, and where Debian's tools are installed a .deb too.
set(CPACK_GENERATOR TGZ)
set(CPACK_STRIP_FILES ON)

find_program(DPKG_SHLIBDEPS dpkg-shlibdeps)
if(DPKG_SHLIBDEPS)
  list(APPEND CPACK_GENERATOR DEB)
  set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
  set(CPACK_DEBIAN_PACKAGE_MAINTAINER "The kiln project")
  set(CPACK_DEBIAN_PACKAGE_SECTION science)
  set(CPACK_DEBIAN_PACKAGE_DESCRIPTION
      "kiln takes a model from text or chats to one that answers, in one program\nand library, with no Python at run time.")
  # This names the package of each library that kiln links with. The line below has what it cannot
  # see: the certificates that the hub needs.
  set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
  set(CPACK_DEBIAN_PACKAGE_DEPENDS ca-certificates)
  set(CPACK_DEBIAN_PACKAGE_SUGGESTS "bash-completion, openmpi-bin")
  # CUDA is often installed without packages, so NVIDIA's can only be recommended. If this machine
  # has them, they are among the dependencies too.
  if(KILN_HAS_CUDA)
    set(CPACK_DEBIAN_PACKAGE_RECOMMENDS libcublas-${CUDAToolkit_VERSION_MAJOR}-${CUDAToolkit_VERSION_MINOR})
  endif()
  if(KILN_HAS_CUDNN)
    string(APPEND CPACK_DEBIAN_PACKAGE_RECOMMENDS ", libcudnn9-cuda-${CUDAToolkit_VERSION_MAJOR}, "
           cuda-nvrtc-${CUDAToolkit_VERSION_MAJOR}-${CUDAToolkit_VERSION_MINOR})
  endif()
endif()
include(CPack)
