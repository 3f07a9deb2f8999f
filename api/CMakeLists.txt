ferry_folder(api
  callable.cc
  client.cc
  client_datasets.cc
  client_jobs.cc
  consumer.cc
  graceful_stop.cc
  graph.cc
  master.cc
  member_watch.cc
  partial_run.cc
  pool.cc
  publication.cc
  remote_pool.cc
  session.cc
  session_graph.cc
  trace.cc
  worker.cc
  worker_addresses.cc
  worker_report.cc
  worker_runtime.cc
  worker_runtime_sessions.cc
  LINKS ferry_jobs)

# The one library that users link.
add_library(tensorferry SHARED $<TARGET_OBJECTS:ferry_api> $<TARGET_OBJECTS:ferry_base>)
add_library(tensorferry::tensorferry ALIAS tensorferry)
target_include_directories(tensorferry PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_compile_features(tensorferry PUBLIC cxx_std_20)
target_link_libraries(tensorferry
  PUBLIC absl::inlined_vector absl::status absl::statusor absl::time
  PRIVATE ferry_jobs)
target_link_options(tensorferry PRIVATE LINKER:--version-script=${PROJECT_SOURCE_DIR}/cmake/exports.map)
# A release keeps source compatibility only, so a program must not load another's library unawares.
set_target_properties(tensorferry PROPERTIES
  VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
