#include "tools/viewer/server.h"

#include <fcntl.h>
#include <httplib.h>

#include <algorithm>
#include <chrono>
#include <random>

#include "core/text.h"
#include "tools/convert/export/exporter.h"
#include "tools/convert/formats/file_name.h"
#include "tools/viewer/assets.h"
#include "tools/viewer/routes.h"

namespace steptape::viewer {
namespace {

constexpr const char* kLoopback = "127.0.0.1";
constexpr int kUsualPort = 7770;
constexpr size_t kThreads = 32;  // A connection keeps its thread while it is idle, and each browser opens six.

using Route = Result<Json> (*)(const Request&);
constexpr std::array<std::pair<std::string_view, Route>, 17> kRoutes = {{{"/api/run", AnswerRun},
                                                                         {"/api/layers", AnswerLayers},
                                                                         {"/api/ranks", AnswerRanks},
                                                                         {"/api/history", AnswerHistory},
                                                                         {"/api/step", AnswerStep},
                                                                         {"/api/op", AnswerOp},
                                                                         {"/api/hit", AnswerNextHit},
                                                                         {"/api/tensor", AnswerTensor},
                                                                         {"/api/picture", AnswerPicture},
                                                                         {"/api/elements", AnswerElements},
                                                                         {"/api/pair", AnswerPair},
                                                                         {"/api/pair_elements", AnswerPairElements},
                                                                         {"/api/check", AnswerCheck},
                                                                         {"/api/rule", AnswerRule},
                                                                         {"/api/why", AnswerWhy},
                                                                         {"/api/diff", AnswerDiff},
                                                                         {"/api/compare", AnswerCompare}}};

constexpr std::string_view kPage = R"(<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>Steptape</title>
<link rel="icon" href="data:,">
<link rel="stylesheet" href="app.css?token={0}">
<script type="module" src="app.js?token={0}"></script>
<body><noscript>This page needs JavaScript. "steptape report" writes one that does not.</noscript></body>
</html>
)";

std::string NewSecret() {
  std::random_device random;
  return fmt::format("{:08x}{:08x}{:08x}{:08x}", random(), random(), random(), random());
}

// In a time that does not depend on where they differ.
bool IsSecret(std::string_view given, std::string_view secret) {
  int differences = given.size() == secret.size() ? 0 : 1;
  for (size_t i = 0; i < std::min(given.size(), secret.size()); ++i) differences |= given[i] ^ secret[i];
  return differences == 0;
}

// With any port, because a tunnel may have another. Other names could be made to resolve here by any web site.
bool IsLoopbackName(std::string_view host) {
  const size_t colon = host.rfind(':');
  if (colon != std::string_view::npos && ParseInteger(host.substr(colon + 1))) host = host.substr(0, colon);
  return host == kLoopback || Lowercase(host) == "localhost" || host == "[::1]";
}

// The provider's false closes the connection, so that a body which was not read is not taken for the next request.
void Refuse(httplib::Response& response, int status, const std::string& why) {
  response.status = status;
  response.set_header("Connection", "close");
  response.set_content_provider(why.size(), "text/plain; charset=utf-8",
                                [why](size_t, size_t, httplib::DataSink& sink) {
                                  sink.write(why.data(), why.size());
                                  return false;
                                });
}

// Through a provider, because httplib would compress a body, which on loopback only costs time.
void SendAsset(httplib::Response& response, std::string_view contents, const char* type) {
  response.set_content_provider(contents.size(), type, [contents](size_t offset, size_t size, httplib::DataSink& sink) {
    return offset < contents.size() && sink.write(contents.data() + offset, std::min(size, contents.size() - offset));
  });
}

// An answer is lines of JSON, each with one key: any number of `progress` and `draft`, and then `answer` or `error`.
// A line that cannot be sent shows that the page has moved on, and ends the work.
class AnswerStream {
 public:
  struct Abandoned {};
  explicit AnswerStream(httplib::DataSink& sink) : sink_(sink) {}

  void Run(Route route, Shelf& shelf, const Result<Question>& question) {
    const auto report = [this](uint64_t done, uint64_t total) { Report(done, total); };
    const auto report_or_throw = [this](uint64_t done, uint64_t total) {
      Report(done, total);
      if (abandoned_) throw Abandoned();
    };
    const auto send_draft = [this](const Json& draft) { Send("draft", draft); };
    try {
      const Result<Json> answer =
          question.ok() ? route({shelf, *question, report_or_throw, report, send_draft}) : question.error();
      answer.ok() ? Send("answer", *answer) : SendError(answer.error());
    } catch (const Abandoned&) {
      return;
    } catch (const std::exception& exception) {
      SendError({ErrorCode::kIo, exception.what()});
    }
  }

 private:
  using Clock = std::chrono::steady_clock;
  static constexpr std::chrono::milliseconds kBetweenReports{100};

  void Send(std::string_view key, const Json& value) {
    const std::string line =
        fmt::format("{{\"{}\":{}}}\n", key, value.dump(-1, ' ', false, Json::error_handler_t::replace));
    abandoned_ = abandoned_ || !sink_.write(line.data(), line.size());
  }
  void SendError(const Error& error) {
    Send("error", {{"message", error.message}, {"not_recorded", error.code == ErrorCode::kNotRecorded}});
  }
  void Report(uint64_t done, uint64_t total) {
    if (Clock::now() < next_report_) return;
    next_report_ = Clock::now() + kBetweenReports;
    Send("progress", static_cast<double>(done) / static_cast<double>(std::max<uint64_t>(total, 1)));
  }

  httplib::DataSink& sink_;
  Clock::time_point next_report_ = Clock::now() + kBetweenReports;
  bool abandoned_ = false;
};

void SendAnswer(httplib::Response& response, Route route, Shelf& shelf, const Result<Question>& question) {
  response.set_chunked_content_provider("application/x-ndjson", [=, &shelf](size_t, httplib::DataSink& sink) {
    AnswerStream(sink).Run(route, shelf, question);
    sink.done();
    return true;
  });
}

Status SendNpy(httplib::Response& response, Shelf& shelf, const Result<Question>& question) {
  STEPTAPE_TRY(question);
  STEPTAPE_ASSIGN(const Shelf::Loan trace, shelf.Borrow(*question, Shelf::Parts::kJoinedUnlessRankIsNamed));
  STEPTAPE_ASSIGN(const OwnedTensor found, TensorAsked(*trace, *question));
  if (!found.tensor.has_values()) return found.tensor.ReadValues().error();
  response.set_header(
      "Content-Disposition",
      fmt::format("attachment; filename=\"{}.step-{}.npy\"",
                  convert::SafeFileName(convert::NameWithLaterCall(found.tensor)), FormatStep(found.step->number)));
  response.set_chunked_content_provider("application/octet-stream", [trace, found](size_t, httplib::DataSink& sink) {
    const Status sent = convert::StreamNpy(found.tensor, [&](ByteSpan bytes) {
      const bool taken = bytes.empty() || sink.write(reinterpret_cast<const char*>(bytes.data()), bytes.size());
      return taken ? Status() : Error{ErrorCode::kUnavailable, "the download was cancelled"};
    });
    if (sent.ok()) sink.done();
    return sent.ok();
  });
  return {};
}

}  // namespace

Server::Server(std::vector<Shelf::Run> runs)
    : shelf_(std::move(runs)),
      token_(NewSecret()),
      launch_key_(NewSecret()),
      http_(std::make_unique<httplib::Server>()) {
  http_->new_task_queue = [] { return new httplib::ThreadPool(kThreads); };
  // httplib's default would let another process listen on the same port.
  http_->set_socket_options([](int socket) {
    const int yes = 1;
    setsockopt(socket, SOL_SOCKET, SO_REUSEADDR, &yes, sizeof(yes));
    fcntl(socket, F_SETFD, FD_CLOEXEC);
  });
  http_->set_tcp_nodelay(true).set_keep_alive_max_count(1000).set_write_timeout(60);
  http_->set_default_headers(
      {{"Content-Security-Policy",
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'"},
       {"Cross-Origin-Resource-Policy", "same-origin"},
       {"X-Content-Type-Options", "nosniff"},
       {"Referrer-Policy", "no-referrer"},
       {"Cache-Control", "no-store"}});
  http_->set_pre_routing_handler([this](const httplib::Request& request, httplib::Response& response) {
    Handle(request, response);
    return httplib::Server::HandlerResponse::Handled;
  });
}

Server::~Server() = default;

Result<int> Server::Bind(std::optional<int> port) {
  port_ = port.value_or(kUsualPort);
  if (port_ != 0 && http_->bind_to_port(kLoopback, port_)) return port_;
  if (port.value_or(0) == 0) {
    port_ = http_->bind_to_any_port(kLoopback);
    if (port_ > 0) return port_;
  }
  return MakeError(ErrorCode::kUnavailable, "cannot listen on port {} of {}: {}. Choose another with --port",
                   port.value_or(0), kLoopback, std::strerror(errno));
}

std::string Server::url() const { return fmt::format("http://{}:{}/?token={}", kLoopback, port_, token_); }

std::string Server::launch_url() const { return fmt::format("http://{}:{}/?launch={}", kLoopback, port_, launch_key_); }

Status Server::Serve() {
  if (http_->listen_after_bind()) return {};
  return MakeError(ErrorCode::kUnavailable, "cannot accept connections on port {}: {}", port_, std::strerror(errno));
}

void Server::Handle(const httplib::Request& request, httplib::Response& response) {
  const std::string host = request.get_header_value("Host");
  if (!IsLoopbackName(host)) return Refuse(response, 403, "Open this page as 127.0.0.1 or localhost.");
  if (request.has_header("Origin") && request.get_header_value("Origin") != "http://" + host)
    return Refuse(response, 403, "Other sites may not ask this server.");
  if (request.method != "GET") return Refuse(response, 405, "Only GET is served.");
  if (IsSecret(request.get_param_value("launch"), launch_key_) && std::chrono::steady_clock::now() < launch_deadline_ &&
      !launched_.exchange(true))
    return response.set_redirect("/?token=" + token_);
  if (!IsSecret(request.get_param_value("token"), token_))
    return Refuse(response, 403,
                  "Open the URL that \"steptape view\" printed, with its token. Each start has a new one.");
  if (request.has_header("Range")) return Refuse(response, 400, "Ranges are not served.");

  const std::string& path = request.path;
  if (path == "/") return response.set_content(fmt::format(kPage, token_), "text/html; charset=utf-8");
  if (path == "/app.js") return SendAsset(response, Script(), "text/javascript; charset=utf-8");
  if (path == "/app.css") return SendAsset(response, Styles(), "text/css; charset=utf-8");
  if (path == "/licenses.txt") return SendAsset(response, Licenses(), "text/plain; charset=utf-8");
  const Result<Question> question = Question::Parse(request.params);
  if (path == "/api/npy") {
    if (const Status sent = SendNpy(response, shelf_, question); !sent.ok())
      Refuse(response, 404, sent.error().message);
    return;
  }
  const auto* route = std::ranges::find(kRoutes, path, [](const auto& each) { return each.first; });
  if (route == kRoutes.end()) return Refuse(response, 404, "There is no such page.");
  SendAnswer(response, route->second, shelf_, question);
}

}  // namespace steptape::viewer
