add_executable(tensorferry_command
  bench_command.cc
  console.cc
  datasets.cc
  doctor.cc
  file_transfer.cc
  host_survey.cc
  jobs.cc
  main.cc
  model_transfer.cc
  progress_bar.cc
  serve.cc
  show_status.cc
  trace.cc)
set_target_properties(tensorferry_command PROPERTIES OUTPUT_NAME tensorferry)
target_link_libraries(tensorferry_command PRIVATE ferry_bench ferry_formats tensorferry ferry_dataplane CLI11::CLI11)
