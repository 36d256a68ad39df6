#pragma once

// Turns text files and records into documents. One thread reads the files in chunks, and any number
// of threads extract the documents from those.

#include <set>

#include "data/records.h"
#include "data/text.h"

namespace kiln {

/// A document, or a stretch of a long one.
struct Passage {
  std::string_view text;
  std::string_view place;  ///< "a.txt, line 3", for messages.
  bool starts = true;      ///< Whether the document starts with it.
  bool ends = true;
};

/// A few hundred kilobytes of one file: a piece of a plain text, or a batch of records.
class Chunk {
 public:
  using Body = std::function<void(const Passage&)>;

  /// Calls `body` with the text of each document that is not empty. Call it once.
  void extract(const TextOptions& options, const Body& body);

  /// The index of its file among the reader's.
  [[nodiscard]] std::size_t file() const { return file_; }
  [[nodiscard]] std::size_t bytes() const {
    return records_ ? records_->bytes : text_.bytes.size();
  }

 private:
  friend class DocumentReader;

  /// How often something happened in this chunk, and the message for the first time.
  struct Tally {
    int64_t count = 0;
    std::string first;
  };

  void extract_record(const ParsedJson& record, const std::string& place,
                      const TextOptions& options, const std::vector<std::string>& fields,
                      const Body& body);
  void note_unused(const std::string& name, const std::string& place, const TextOptions& options);

  std::size_t file_ = 0;
  TextPiece text_;
  std::optional<RecordBatch> records_;
  Tally bad_, null_;
  std::set<std::string> unused_;
  std::vector<bool> saw_field_;
};

class DocumentReader {
 public:
  /// The arguments must outlive the reader.
  DocumentReader(const std::vector<Path>& files, const TextOptions& options, CutFinder find_cut,
                 Notices& notices);

  /// Nothing at the end.
  [[nodiscard]] std::optional<Chunk> next();
  /// Gives notice of the records that a chunk has left out. Call it with each, once it is
  /// extracted.
  void account_for(const Chunk& chunk);
  /// Names the fields that were not used, and rejects an option that could not be followed. Call it
  /// at the end.
  void finish();

  [[nodiscard]] int64_t stored_bytes_read() const;

 private:
  const std::vector<Path>& files_;
  const TextOptions& options_;
  CutFinder find_cut_;
  Notices& notices_;
  std::size_t opened_ = 0;
  int64_t closed_bytes_ = 0;
  DataFile file_;
  std::optional<TextReader> text_;
  bool saw_records_ = false;
  bool saw_text_ = false;
  std::set<std::string> unused_;
  std::vector<bool> saw_field_;
};

}  // namespace kiln
