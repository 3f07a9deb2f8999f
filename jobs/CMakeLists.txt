ferry_folder(jobs
  attempt.cc
  crew.cc
  data_dirs.cc
  dataset_table.cc
  deliveries.cc
  dispatcher.cc
  file_ops.cc
  file_sink.cc
  file_source.cc
  job.cc
  job_consumer.cc
  job_table.cc
  scheduler.cc
  specs.cc
  task_list.cc
  task_runner.cc
  LINKS ferry_graph ferry_formats)
