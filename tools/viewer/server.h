#pragma once

#include <atomic>
#include <chrono>
#include <memory>

#include "tools/viewer/shelf.h"

namespace httplib {
class Server;
struct Request;
struct Response;
}  // namespace httplib

namespace steptape::viewer {

// Serves the page and its answers on loopback, to those who have its token. No request names a file.
class Server {
 public:
  explicit Server(std::vector<Shelf::Run> runs);
  ~Server();

  // Without a port it takes 7770, or else any that is free, as 0 does. Returns the one it has.
  Result<int> Bind(std::optional<int> port);
  std::string url() const;
  // Leads to that, once and within a minute. A browser's command line can be read by other users, and so must not hold
  // the token.
  std::string launch_url() const;

  // Until the process ends.
  Status Serve();

 private:
  void Handle(const httplib::Request& request, httplib::Response& response);

  Shelf shelf_;
  const std::string token_;
  const std::string launch_key_;
  const std::chrono::steady_clock::time_point launch_deadline_ =
      std::chrono::steady_clock::now() + std::chrono::minutes(1);
  std::atomic<bool> launched_ = false;
  int port_ = 0;
  std::unique_ptr<httplib::Server> http_;
};

}  // namespace steptape::viewer
