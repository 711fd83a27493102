// Tests the broadcast of the leader's address through Hydra's key-value store. The test acts as Hydra.
#include "launcher/pmi/pmi_broadcast.hpp"

#include <gmock/gmock.h>
#include <sys/socket.h>

#include <array>

#include "base/file_descriptor.hpp"
#include "base/files.hpp"

namespace gpucheck {
namespace {

class PmiBroadcastTest : public testing::Test {
 protected:
  void SetUp() override {
    std::array<int, 2> sockets{};
    ASSERT_EQ(::socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, sockets.data()), 0);
    hydra_socket_ = FileDescriptor{sockets[0]};
    rank_socket_ = FileDescriptor{sockets[1]};
  }

  /// Returns the requests that `broadcast` sends to Hydra, for which `reply` is already queued.
  std::string collect_requests(PmiBroadcast& broadcast, std::initializer_list<std::string_view> messages,
                               std::string_view reply = "") {
    write_all_bytes(hydra_socket_.get(), reply);
    for (const std::string_view message : messages) broadcast.observe_message(message, rank_socket_.get());
    std::array<char, 4096> buffer{};
    const ssize_t byte_count = ::recv(hydra_socket_.get(), buffer.data(), buffer.size(), 0);
    return {buffer.data(), static_cast<std::size_t>(std::max<ssize_t>(byte_count, 0))};
  }

  static constexpr std::string_view kvs_name_reply = "cmd=my_kvsname kvsname=kvs_7\n";
  static constexpr std::string_view barrier_request = "cmd=barrier_in\n";
  std::vector<std::string> received_values;
  PmiBroadcast receiver{[this](std::string_view text) { received_values.emplace_back(text); }};

 private:
  FileDescriptor hydra_socket_;
  FileDescriptor rank_socket_;
};

TEST_F(PmiBroadcastTest, PutsValueOnceAndReplacesOversizedValue) {
  PmiBroadcast sender{"address_entry"};
  EXPECT_EQ(collect_requests(sender, {kvs_name_reply, barrier_request, barrier_request}),
            "cmd=put kvsname=kvs_7 key=gpucheck value=address_entry\n");
  PmiBroadcast oversized_sender{std::string(1000, 'x')};
  EXPECT_THAT(collect_requests(oversized_sender, {kvs_name_reply, barrier_request}),
              testing::EndsWith(" value=none\n"));
}

TEST_F(PmiBroadcastTest, GetsValueOnce) {
  EXPECT_EQ(collect_requests(receiver,
                             {kvs_name_reply, barrier_request, "cmd=barrier_out\n", "cmd=barrier_in group=0,1:5\n",
                              "cmd=barrier_out tag=5\n"},
                             "cmd=get_result rc=0 value=address_entry found=TRUE\n"),
            "cmd=get kvsname=kvs_7 key=gpucheck\n");
  EXPECT_THAT(received_values, testing::ElementsAre("address_entry"));
}

TEST_F(PmiBroadcastTest, SendsNoRequestAfterPartialLine) {
  EXPECT_EQ(collect_requests(receiver, {kvs_name_reply, barrier_request, "cmd=barrier_out"}, " rc=0\n"), "");
  EXPECT_THAT(received_values, testing::IsEmpty());
}

}  // namespace
}  // namespace gpucheck
