#pragma once

#include <stdexcept>

namespace kiln {

/// A run or a check failed. The program exits with status 1.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// A flag, a file or an argument is at fault. The program exits with status 2.
class InputError : public Error {
 public:
  using Error::Error;
};

}  // namespace kiln
