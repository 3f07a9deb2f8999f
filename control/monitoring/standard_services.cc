#include "control/monitoring/standard_services.h"

#include <algorithm>

#include "absl/strings/str_replace.h"
#include <google/protobuf/descriptor.h>
#include <google/protobuf/descriptor.pb.h>

#include "proto/control.pb.h"
#include "proto/services.pb.h"

namespace tensorferry {
namespace {

constexpr char kHealthService[] = "grpc.health.v1.Health";

namespace protobuf = google::protobuf;

// The file first, and then all that it imports.
void AddWithImports(const protobuf::FileDescriptor& file,
                    std::set<const protobuf::FileDescriptor*>& seen,
                    reflection::Answer::Files& files) {
  if (!seen.insert(&file).second) return;
  protobuf::FileDescriptorProto copy;
  file.CopyTo(&copy);
  files.add_files(copy.SerializeAsString());
  for (int i = 0; i < file.dependency_count(); ++i)
    AddWithImports(*file.dependency(i), seen, files);
}

void CopyWithImports(const protobuf::FileDescriptor& file, protobuf::DescriptorPool& pool) {
  for (int i = 0; i < file.dependency_count(); ++i) CopyWithImports(*file.dependency(i), pool);
  protobuf::FileDescriptorProto copy;
  file.CopyTo(&copy);
  if (pool.FindFileByName(copy.name()) == nullptr) pool.BuildFile(copy);
}

protobuf::FileDescriptorProto StandardHealthFile() {
  protobuf::FileDescriptorProto file;
  health::HealthCheckRequest::descriptor()->file()->CopyTo(&file);
  const std::string ours = file.package();
  file.set_name("grpc/health/v1/health.proto");
  file.set_package("grpc.health.v1");
  const auto rename = [&](std::string* type) {
    absl::StrReplaceAll({{ours, file.package()}}, type);
  };
  for (protobuf::DescriptorProto& message : *file.mutable_message_type()) {
    for (protobuf::FieldDescriptorProto& field : *message.mutable_field()) {
      if (field.has_type_name()) rename(field.mutable_type_name());
    }
  }
  for (protobuf::MethodDescriptorProto& method : *file.mutable_service(0)->mutable_method()) {
    rename(method.mutable_input_type());
    rename(method.mutable_output_type());
  }
  return file;
}

// Not the process's own pool, which would also show the host program's messages.
const protobuf::DescriptorPool& Pool() {
  static const protobuf::DescriptorPool* const pool = [] {
    auto* made = new protobuf::DescriptorPool;
    // Naming its table makes the linker keep the file, which has no message to name.
    const char* services = descriptor_table_tensorferry_2fproto_2fservices_2eproto.filename;
    CopyWithImports(*protobuf::DescriptorPool::generated_pool()->FindFileByName(services), *made);
    made->BuildFile(StandardHealthFile());
    return made;
  }();
  return *pool;
}

// Answers one request of gRPC's reflection protocol. `services` are the server's, by full name.
reflection::Answer Reflect(const reflection::Question& question,
                           const std::vector<std::string>& services) {
  reflection::Answer answer;
  answer.set_host(question.host());
  *answer.mutable_question() = question;
  const protobuf::FileDescriptor* file = question.has_symbol()
                                             ? Pool().FindFileContainingSymbol(question.symbol())
                                             : Pool().FindFileByName(question.file_name());
  if (question.has_list_services()) {
    for (const std::string& name : services)
      answer.mutable_services()->add_services()->set_name(name);
  } else if (file != nullptr) {
    std::set<const protobuf::FileDescriptor*> seen;
    AddWithImports(*file, seen, *answer.mutable_files());
  } else if (Pool().FindMessageTypeByName(question.extended_type()) != nullptr) {
    answer.mutable_no_extensions()->set_name(question.extended_type());
  } else {
    answer.mutable_failure()->set_code(static_cast<int>(absl::StatusCode::kNotFound));
    answer.mutable_failure()->set_message("this server has no such file or symbol");
  }
  return answer;
}

using Health = health::HealthCheckResponse;

grpc::ByteBuffer Serialise(const google::protobuf::MessageLite& message) {
  const grpc::Slice slice(message.SerializeAsString());
  return {&slice, 1};
}

grpc::ByteBuffer Serialise(Health::ServingStatus status) {
  Health response;
  response.set_status(status);
  return Serialise(response);
}

Health::ServingStatus StatusOf(bool serving) {
  return serving ? Health::SERVING : Health::NOT_SERVING;
}

}  // namespace

struct StandardServices::Call {
  grpc::GenericServerContext context;
  grpc::GenericServerAsyncReaderWriter stream{&context};
  grpc::ByteBuffer incoming;

  // Only watches use these, under StandardServices::mutex_.
  bool over = false;
  bool writing = false;
  bool of_known_service = false;
  Health::ServingStatus sent = Health::UNKNOWN;
};

StandardServices::StandardServices(RpcServer& server, std::vector<std::string> services)
    : server_(server), services_(std::move(services)) {
  services_.emplace_back(kHealthService);
  server.Add(generic_);
}

void StandardServices::Listen() {
  const auto call = std::make_shared<Call>();
  void* end = server_.Then([this, call](bool) {
    const MutexLock lock(mutex_);
    call->over = true;
    watches_.erase(call);
  });
  call->context.AsyncNotifyWhenDone(end);
  generic_.RequestCall(&call->context, &call->stream, server_.queue(), server_.queue(),
                       server_.Then([this, call, end](bool ok) {
                         if (!ok) return server_.Discard(end);
                         Listen();
                         Route(call);
                       }));
}

void StandardServices::Route(const CallPtr& call) {
  const std::string& method = call->context.method();
  // Health checks need no token: a probe cannot send one, and learns only one bit.
  if (method == "/grpc.health.v1.Health/Check") return Read(call, &StandardServices::Check);
  if (method == "/grpc.health.v1.Health/Watch") return Read(call, &StandardServices::Watch);
  if (method != "/grpc.reflection.v1.ServerReflection/ServerReflectionInfo" &&
      method != "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo") {
    return Finish(call, {grpc::UNIMPLEMENTED, "this server has no such method"});
  }
  const absl::Status admitted = server_.Admit(call->context);
  admitted.ok() ? Read(call, &StandardServices::Answer) : Finish(call, ToGrpc(admitted));
}

template <typename Request>
void StandardServices::Read(const CallPtr& call,
                            void (StandardServices::*next)(const CallPtr&, const Request&)) {
  call->stream.Read(&call->incoming, server_.Then([this, call, next](bool ok) {
    if (!ok) return Finish(call, grpc::Status::OK);
    grpc::Slice bytes;
    Request request;
    if (!call->incoming.DumpToSingleSlice(&bytes).ok() ||
        !request.ParseFromArray(bytes.begin(), static_cast<int>(bytes.size()))) {
      return Finish(call, {grpc::INVALID_ARGUMENT, "the request is malformed"});
    }
    call->incoming.Clear();
    (this->*next)(call, request);
  }));
}

void StandardServices::Finish(const CallPtr& call, const grpc::Status& status) {
  call->stream.Finish(status, server_.Then([call](bool) {}));
}

void StandardServices::Answer(const CallPtr& call, const reflection::Question& question) {
  call->stream.Write(Serialise(Reflect(question, services_)), server_.Then([this, call](bool ok) {
    ok ? Read(call, &StandardServices::Answer) : Finish(call, grpc::Status::CANCELLED);
  }));
}

bool StandardServices::Has(const std::string& service) const {
  return service.empty() || std::ranges::count(services_, service) > 0;
}

void StandardServices::Check(const CallPtr& call, const health::HealthCheckRequest& request) {
  if (!Has(request.service())) {
    return Finish(call, {grpc::NOT_FOUND, "this server has no such service"});
  }
  call->stream.WriteAndFinish(Serialise(StatusOf(serving())), {}, grpc::Status::OK,
                              server_.Then([call](bool) {}));
}

void StandardServices::Watch(const CallPtr& call, const health::HealthCheckRequest& request) {
  const MutexLock lock(mutex_);
  if (call->over) return;
  call->of_known_service = Has(request.service());
  watches_.insert(call);
  WriteIfChanged(call);
}

void StandardServices::WriteIfChanged(const CallPtr& call) {
  const auto status = call->of_known_service ? StatusOf(serving_) : Health::SERVICE_UNKNOWN;
  if (call->over || call->writing || std::exchange(call->sent, status) == status) return;
  call->writing = true;
  call->stream.Write(Serialise(status), server_.Then([this, call](bool ok) {
    const MutexLock lock(mutex_);
    call->writing = false;
    if (ok) WriteIfChanged(call);
  }));
}

bool StandardServices::serving() {
  const MutexLock lock(mutex_);
  return serving_;
}

void StandardServices::set_serving(bool serving) {
  const MutexLock lock(mutex_);
  serving_ = serving;
  for (const CallPtr& call : watches_) WriteIfChanged(call);
}

}  // namespace tensorferry
