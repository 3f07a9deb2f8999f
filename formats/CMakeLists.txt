ferry_folder(formats
  file_tasks.cc
  input_file.cc
  load_model.cc
  model_folder.cc
  model_layout.cc
  npy.cc
  numpy_dtype.cc
  output_file.cc
  python_literal.cc
  safetensors.cc
  store_model.cc
  tensor_file.cc
  trace_file.cc
  LINKS ferry_base ferry_proto nlohmann_json::nlohmann_json)
