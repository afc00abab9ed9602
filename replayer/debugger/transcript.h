#pragma once

#include <fstream>
#include <memory>
#include <optional>

#include "replayer/debugger/connection.h"

// A conversation as text, a line for each message: `> CALL FIELDS` to the server, `< CALL FIELDS` from it, and
// `* LINE` for what was typed. docs/testing-a-front-end.md has the format.
namespace steptape {

inline constexpr uint64_t kLargestTranscript = uint64_t{1} << 30;
// In place of a reply's fields.
inline constexpr std::string_view kEmptyReply = "ok";
inline constexpr std::string_view kLostReply = "lost";
inline constexpr std::string_view kRefusedReply = "refused";

// Writes a conversation down, compares it with an earlier one, or both.
class Transcript {
 public:
  // Either path may be empty.
  static Result<std::unique_ptr<Transcript>> Open(const std::string& output, const std::string& expected);

  // The same connection, with its messages going here too. After a difference or a failed write its calls fail.
  std::unique_ptr<Connection> Observe(std::unique_ptr<Connection> connection);

  void Add(const std::string& line);
  // Makes the file show all so far. Fails from the first difference or failed write on.
  Status Flush();
  // Notes a difference if more was expected. Fails if the file could not be written.
  Status Close();
  // Lines for people.
  const std::optional<std::string>& difference() const { return difference_; }

 private:
  struct Expected {
    size_t number;
    std::string line;
  };
  void NoteDifference(std::string_view actual);

  std::string output_path_;
  std::ofstream output_;
  bool began_ = false;
  std::string expected_path_;
  std::vector<Expected> expected_;
  size_t lines_matched_ = 0;
  std::optional<std::string> difference_;
};

}  // namespace steptape
