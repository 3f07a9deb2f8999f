#pragma once

#include <functional>

#include <grpcpp/support/channel_arguments.h>

namespace tensorferry {

// Has a channel call `hook` with each new socket, just before connecting it. If the hook returns
// false the attempt fails, and the channel tries again later.
void SetConnectHook(grpc::ChannelArguments& arguments, std::function<bool(int socket)> hook);

}  // namespace tensorferry
