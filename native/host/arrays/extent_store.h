#pragma once

#include <cerrno>

#include "host/arrays/array_file.h"

namespace oversub::host {

// Disk space that is reserved in a file and charged to the spill budget.
class Extent : public std::enable_shared_from_this<Extent> {
 public:
  Extent(std::shared_ptr<ArrayFile> file, Span span, bool in_common_file)
      : file_(std::move(file)), span_(span), in_common_file_(in_common_file) {}
  ~Extent();
  Extent(const Extent&) = delete;
  Extent& operator=(const Extent&) = delete;

  const std::shared_ptr<ArrayFile>& file() const { return file_; }
  Span span() const { return span_; }

  // For when pages of it stay mapped that no segment knows of.
  void keep_for_good() { self_ = shared_from_this(); }

  void lend() { lent_ = true; }
  // False while another process may read it.
  bool is_writable();

 private:
  std::shared_ptr<ArrayFile> file_;
  Span span_;
  bool in_common_file_;
  bool lent_ = false;
  std::shared_ptr<Extent> self_;
};

// Hands out extents, within a bounded number of descriptors.
class ExtentStore {
 public:
  void set_folder(std::string folder) { folder_ = std::move(folder); }
  const std::string& folder() const { return folder_; }

  // An errno that no disk gives.
  static constexpr int kOverBudget = ERANGE;

  // Null on failure, with errno set.
  std::shared_ptr<Extent> reserve(Bytes size);

  // For a program that is about to become that user, who may not be able to write to the folder.
  void keep_a_file_for(uid_t user);

  // A forked child must not append to its parent's file.
  void forget_files();

 private:
  std::shared_ptr<ArrayFile> file_for(Bytes size);
  std::shared_ptr<ArrayFile> new_file();
  bool disk_has_room_for(Bytes promised, const ArrayFile& newest);

  std::string folder_;
  std::weak_ptr<ArrayFile> common_;
  std::shared_ptr<ArrayFile> kept_;
  std::vector<std::weak_ptr<ArrayFile>> files_;
  bool announced_ = false;
};

}  // namespace oversub::host
