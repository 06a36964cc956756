#pragma once

#include <sys/stat.h>
#include <unistd.h>

#include <optional>
#include <utility>

namespace oversub {

// Owns a file descriptor, or -1.
class Descriptor {
 public:
  explicit Descriptor(int number = -1) : number_(number) {}
  Descriptor(Descriptor&& other) noexcept : number_(other.release()) {}
  ~Descriptor() {
    if (number_ >= 0) close(number_);
  }

  int get() const { return number_; }
  int release() { return std::exchange(number_, -1); }

 private:
  int number_;
};

// The file that a descriptor or a path leads to. If there is none, it equals nothing.
class FileIdentity {
 public:
  FileIdentity() = default;
  explicit FileIdentity(int descriptor) {
    if (struct stat file; fstat(descriptor, &file) == 0) inode_ = {file.st_dev, file.st_ino};
  }
  explicit FileIdentity(const char* path) {
    if (struct stat file; stat(path, &file) == 0) inode_ = {file.st_dev, file.st_ino};
  }

  bool operator==(const FileIdentity& other) const { return inode_ && inode_ == other.inode_; }

 private:
  std::optional<std::pair<dev_t, ino_t>> inode_;
};

}  // namespace oversub
