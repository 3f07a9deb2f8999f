#include "control/monitoring/reflection.h"

#include <set>

#include "absl/strings/str_replace.h"
#include <google/protobuf/descriptor.h>
#include <google/protobuf/descriptor.pb.h>

#include "base/text.h"
#include "proto/control.pb.h"
#include "proto/health.pb.h"
#include "proto/services.pb.h"

namespace tensorferry {
namespace {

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

}  // namespace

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

}  // namespace tensorferry
