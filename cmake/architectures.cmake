# Sets CMAKE_CUDA_ARCHITECTURES: to those of this machine's cards, or with none or with
# KILN_ALL_CARDS to all that kiln is for. The newest also gets PTX, which later cards can compile.

execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --list-gpu-code OUTPUT_VARIABLE known)
string(REGEX MATCHALL "[0-9]+" known "${known}")
execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
                OUTPUT_VARIABLE listed ERROR_QUIET)
string(REGEX MATCHALL "[0-9]+\\.[0-9]" listed "${listed}")
string(REPLACE "." "" listed "${listed}")

# Keeps those from 80 on that the toolkit can build for.
function(kiln_buildable result)
  set(kept "")
  foreach(card IN LISTS ARGN)
    if(card GREATER_EQUAL 80 AND card IN_LIST known AND NOT card IN_LIST kept)
      list(APPEND kept ${card})
    endif()
  endforeach()
  list(SORT kept COMPARE NATURAL)
  set(${result} "${kept}" PARENT_SCOPE)
endfunction()

kiln_buildable(cards ${listed})
if(KILN_ALL_CARDS OR NOT cards)
  kiln_buildable(cards 80 89 90 100 120)
endif()
list(POP_BACK cards newest)
list(TRANSFORM cards APPEND -real)
set(CMAKE_CUDA_ARCHITECTURES ${cards} ${newest})
