#include "diagnosis/log/log_file.hpp"

#include <archive.h>
#include <fmt/format.h>
#include <unistd.h>
#include <zlib.h>

#include <cerrno>
#include <cstring>
#include <filesystem>

#include "base/regex.hpp"
#include "base/units.hpp"
#include "base/usage_error.hpp"

namespace gpucheck {
namespace {

constexpr std::size_t input_block_bytes = 128 * 1024;
constexpr int gzip_first_byte = 0x1f;
constexpr int gzip_window_bits = MAX_WBITS + 16;
constexpr std::size_t max_sampled_bytes = 64 * 1024;
// A pipe or a device may never end. A file may start with any number of NUL bytes after log rotation.
constexpr std::int64_t max_blank_stream_bytes = 16 * MiB;

/// Identifies the formats that are stored with logs and can contain enough text to resemble one. Returns an
/// empty string for any other data.
std::string_view identify_non_log_format(std::string_view start) {
  static const Regex pickle_header{R"(\A\x80[\x02-\x05])"};
  static const Regex tar_header{R"((?s)\A.{99}\x00(?:[0-7 ]{7}\x00){3})"};
  static const Regex recorder_json{
      R"re(\A\s*\{\s*"(?:comm_lib_version|entries|nccl_comm_state|nccl_version|pg_config|pg_status|version)":(?s:.*?)"(?:collective_seq_id|pg_config|profiling_name)":)re"};
  if (recorder_json.has_match(start)) return "a Flight Recorder dump";
  if (tar_header.has_match(start)) return "a tar archive (extract it first)";
  if (start.starts_with("\177ELF")) return "a program or a core dump";
  if (start.starts_with("PK\x03\x04")) return "a zip archive or a checkpoint";
  if (pickle_header.has_match(start.substr(0, 2))) return "a Python pickle, such as a Flight Recorder dump";
  return {};
}

/// Returns whether a line of `text` starts with a compression header, as after `cat a.log b.log.gz`.
bool contains_compressed_data(std::string_view text) {
  static const Regex magic_number{R"((?x)\n(?: \x1f\x8b\x08 | BZh[1-9]1AY&SY | \xfd7zXZ\x00 | \x5d\x00\x00..\xff{8}
      | \x28\xb5\x2f\xfd | \x04\x22\x4d\x18 ))"};
  return magic_number.has_match(text);
}

[[noreturn]] void reject_mixed_data(const std::string& path) {
  throw UsageError{
      fmt::format("cannot read {}: it mixes compressed and other data; pass them as separate files", path)};
}

}  // namespace

// zlib decodes an outer gzip layer, because libarchive's gzip filter verifies no
// checksum, and discards the last 64 KiB of a truncated stream, which contain a killed job's error.
LogFile::LogFile(std::string path)
    : path_{std::move(path)},
      file_{path_ == "-" ? ::fdopen(::dup(STDIN_FILENO), "rb") : std::fopen(path_.c_str(), "rb"), std::fclose},
      archive_{nullptr, archive_read_free} {
  if (!file_) throw UsageError{fmt::format("cannot read {}: {}", path_, std::strerror(errno))};
  std::error_code ignored;
  is_regular_file_ = std::filesystem::is_regular_file(path_ == "-" ? "/dev/stdin" : path_, ignored);
  if (std::ungetc(std::fgetc(file_.get()), file_.get()) == gzip_first_byte) {
    gzip_stream_ = {new z_stream{}, [](z_stream* stream) {
                      inflateEnd(stream);
                      delete stream;
                    }};
    if (inflateInit2(gzip_stream_.get(), gzip_window_bits) != Z_OK) throw std::bad_alloc{};
    gzip_block_.resize(input_block_bytes);
  }
  input_block_.resize(input_block_bytes);
  archive_.reset(archive_read_new());
  // archive_read_support_filter_all is avoided, because its other filters start external programs.
  for (const auto enable :
       {archive_read_support_filter_gzip, archive_read_support_filter_bzip2, archive_read_support_filter_xz,
        archive_read_support_filter_lzma, archive_read_support_filter_zstd, archive_read_support_filter_lz4,
        archive_read_support_format_raw, archive_read_support_format_empty}) {
    enable(archive_.get());
  }
  const auto read_callback = [](archive*, void* context, const void** block) -> la_ssize_t {
    auto* const file = static_cast<LogFile*>(context);
    *block = file->input_block_.data();
    return file->read_input_block();
  };
  archive_entry* entry = nullptr;
  int status = archive_read_open(archive_.get(), this, nullptr, read_callback, nullptr);
  if (status == ARCHIVE_OK) status = archive_read_next_header(archive_.get(), &entry);
  is_finished_ = status != ARCHIVE_OK;
  if (status < ARCHIVE_OK) handle_archive_error();
}

std::ptrdiff_t LogFile::read_input_block() {
  const std::size_t byte_count =
      gzip_stream_ ? inflate_input_block() : std::fread(input_block_.data(), 1, input_block_bytes, file_.get());
  if (std::ferror(file_.get()) != 0) input_error_ = std::strerror(errno);
  if (!input_error_.empty()) return -1;
  input_bytes_ += static_cast<std::int64_t>(byte_count);
  is_input_exhausted_ = byte_count == 0;
  return static_cast<std::ptrdiff_t>(byte_count);
}

std::size_t LogFile::inflate_input_block() {
  z_stream& stream = *gzip_stream_;
  stream.next_out = input_block_.data();
  stream.avail_out = input_block_bytes;
  while (stream.avail_out > 0 && input_error_.empty()) {
    if (stream.avail_in == 0) {
      stream.next_in = gzip_block_.data();
      stream.avail_in = std::fread(gzip_block_.data(), 1, gzip_block_.size(), file_.get());
    }
    if (stream.avail_in == 0) {
      is_truncated_ = stream.total_in > 0;  // inflateReset clears it after each complete member.
      break;
    }
    const int status = inflate(&stream, Z_NO_FLUSH);
    if (status == Z_STREAM_END) inflateReset(&stream);
    if (status < Z_OK) input_error_ = "its gzip data is corrupt, or other data follows it";
  }
  return input_block_bytes - stream.avail_out;
}

void LogFile::handle_archive_error() {
  is_finished_ = true;
  if (is_input_exhausted_) {
    is_truncated_ = true;
    return;
  }
  const char* const message = archive_error_string(archive_.get());
  throw UsageError{fmt::format(
      "cannot read {}: {}", path_,
      input_error_.empty() ? fmt::format("its compressed data is corrupt ({})", message == nullptr ? "" : message)
                           : input_error_)};
}

std::size_t LogFile::read_text(std::span<char> buffer) {
  if (pending_text_.empty() && !is_finished_) {
    // archive_read_data is avoided, because it discards the copied blocks when a later block fails.
    const void* block = nullptr;
    std::size_t block_bytes = 0;
    la_int64_t offset = 0;
    const int status = archive_read_data_block(archive_.get(), &block, &block_bytes, &offset);
    is_finished_ = status != ARCHIVE_OK;
    if (status < ARCHIVE_OK) handle_archive_error();
    // libarchive ignores data that follows a compressed stream.
    if (status == ARCHIVE_EOF && archive_filter_bytes(archive_.get(), -1) < input_bytes_) reject_mixed_data(path_);
    if (status == ARCHIVE_OK) pending_text_ = {static_cast<const char*>(block), block_bytes};
    require_text(pending_text_);
  }
  const std::size_t byte_count = pending_text_.copy(buffer.data(), buffer.size());
  pending_text_.remove_prefix(byte_count);
  return byte_count;
}

void LogFile::require_text(std::string_view block) {
  if (const std::string_view format = sampled_bytes_ == 0 ? identify_non_log_format(block) : ""; !format.empty())
    throw UsageError{fmt::format("{} is {}, not a text log", path_, format)};
  if (contains_compressed_data(block)) reject_mixed_data(path_);
  // NUL bytes are ignored: log rotation and crashes leave runs of them, and UTF-16 has one in each character.
  has_content_ = has_content_ || block.find_first_not_of(std::string_view{" \t\r\n\0", 5}) != std::string_view::npos;
  blank_bytes_ = has_content_ ? 0 : blank_bytes_ + std::ssize(block);
  if (blank_bytes_ > max_blank_stream_bytes && !is_regular_file_) {
    throw UsageError{fmt::format("{} has no text in its first {}", path_, format_size(max_blank_stream_bytes))};
  }
  for (std::size_t index = 0; index < block.size() && sampled_bytes_ < max_sampled_bytes; ++index) {
    const auto byte = static_cast<unsigned char>(block[index]);
    if (byte == 0) continue;
    const bool is_terminal_control = (byte >= '\a' && byte <= '\r') || byte == '\x1b';
    ++sampled_bytes_;
    control_bytes_ += byte < ' ' && !is_terminal_control ? 1 : 0;
    non_ascii_bytes_ += byte >= 0x80 ? 1 : 0;
  }
  // Random or compressed data has 9% of such control bytes, and 50% of non-ASCII bytes.
  const std::size_t max_control_percent = non_ascii_bytes_ > sampled_bytes_ / 3 ? 1 : 5;
  if (100 * control_bytes_ > max_control_percent * sampled_bytes_)
    throw UsageError{fmt::format("{} is binary data, or compressed in an unsupported format, not a text log", path_)};
}

}  // namespace gpucheck
