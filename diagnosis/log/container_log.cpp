#include "diagnosis/log/container_log.hpp"

#include <string>
#include <utility>

#include "base/json.hpp"
#include "base/regex.hpp"
#include "base/text.hpp"

namespace gpucheck {
namespace {

/// Group 1 is the JSON string of a record's text.
const Regex& get_container_record_pattern() {
  static const Regex pattern{
      R"re(^(?:\xef\xbb\xbf)?\{(?=.*?"stream": ?"std).*?(?<!\\)"log": ?("(?:[^"\\\n]++|\\.)*+"))re"};
  return pattern;
}

/// Appends the text of the record in `line` to `output`, or `line` itself if it is not a valid record.
void decode_container_record(std::string_view line, std::string& output) {
  constexpr std::size_t partial_record_bytes = 16 * 1024;  // Docker splits a longer line into several records.
  const auto match = get_container_record_pattern().find_first_match(line);
  const Json text = match ? Json::parse((*match)[1], nullptr, /*allow_exceptions=*/false) : Json{};
  if (!text.is_string()) {
    output += line;
    return;
  }
  const auto& decoded_text = text.get_ref<const std::string&>();
  output += decoded_text;
  if (!decoded_text.ends_with('\n') && decoded_text.size() < partial_record_bytes) output += '\n';
}

class ContainerLogDecoder {
 public:
  explicit ContainerLogDecoder(ByteSource source) : source_{std::move(source)} {
    while (input_.size() < block_bytes && !is_exhausted_) append_block();
    is_container_log_ = contains(input_, "\"stream\":") && get_container_record_pattern().has_match(input_);
    if (!is_container_log_) output_ = std::move(input_);
  }

  std::size_t operator()(std::span<char> buffer) {
    while (output_position_ == output_.size()) {
      if (!is_container_log_) return is_exhausted_ ? 0 : source_(buffer);
      if (is_exhausted_ && input_.empty()) return 0;
      decode_block();
    }
    const std::size_t byte_count = output_.copy(buffer.data(), buffer.size(), output_position_);
    output_position_ += byte_count;
    return byte_count;
  }

 private:
  static constexpr std::size_t block_bytes = 64 * 1024;
  static constexpr std::size_t max_record_bytes = 1024 * 1024;

  void append_block() {
    std::array<char, block_bytes> block;  // NOLINT(cppcoreguidelines-pro-type-member-init): `source_` fills it.
    const std::size_t byte_count = source_(block);
    input_.append(block.data(), byte_count);
    is_exhausted_ = byte_count == 0;
  }

  void decode_block() {
    if (!is_exhausted_) append_block();
    output_.clear();
    output_position_ = 0;
    std::size_t begin = 0;
    for (std::size_t end = input_.find('\n'); end != std::string::npos; end = input_.find('\n', begin)) {
      decode_container_record(std::string_view{input_}.substr(begin, end + 1 - begin), output_);
      begin = end + 1;
    }
    input_.erase(0, begin);
    if (is_exhausted_ || input_.size() > max_record_bytes) decode_container_record(std::exchange(input_, {}), output_);
  }

  ByteSource source_;
  std::string input_;
  std::string output_;
  std::size_t output_position_ = 0;
  bool is_exhausted_ = false;
  bool is_container_log_ = false;
};

}  // namespace

ByteSource decode_container_log(ByteSource source) { return ContainerLogDecoder{std::move(source)}; }

}  // namespace gpucheck
