ferry_folder(formats
  input_file.cc
  npy.cc
  output_file.cc
  python_literal.cc
  safetensors.cc
  tensor_file.cc
  LINKS ferry_base nlohmann_json::nlohmann_json)
