find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir COMMAND_ERROR_IS_FATAL ANY
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

# ferry_python_module(TARGET NANOBIND_OPTIONS...)
function(ferry_python_module target)
  set(unity "${CMAKE_UNITY_BUILD}")
  set(CMAKE_UNITY_BUILD OFF)  # For the library that nanobind makes of its own sources.
  nanobind_add_module(${target} NOMINSIZE NB_SUPPRESS_WARNINGS ${ARGN})
  ferry_sources(${target} native)
  set_target_properties(${target} PROPERTIES UNITY_BUILD "${unity}" OUTPUT_NAME _core)
  target_link_libraries(${target} PRIVATE ferry_api absl::cleanup)
  target_link_options(${target} PRIVATE LINKER:--exclude-libs,ALL)
endfunction()

if(SKBUILD)
  ferry_python_module(_core)
else()
  ferry_python_module(_core NOSTRIP)  # Profiles need its functions' names.
endif()

# The build folder's python/ can go on PYTHONPATH.
set(package ${CMAKE_CURRENT_BINARY_DIR}/tensorferry)
set_target_properties(_core PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${package})
file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}
  tensorferry/*.py tensorferry/py.typed)
foreach(source IN LISTS sources)
  cmake_path(GET source PARENT_PATH folder)
  file(MAKE_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/${folder})
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/${source} ${CMAKE_CURRENT_BINARY_DIR}/${source} SYMBOLIC)
endforeach()
file(CREATE_LINK ${CMAKE_RUNTIME_OUTPUT_DIRECTORY} ${package}/bin SYMBOLIC)

# The module's type stub, which mypy checks the package against. See native/types.h.
add_custom_command(TARGET _core POST_BUILD BYPRODUCTS ${package}/_core.pyi VERBATIM
  COMMAND ${Python_EXECUTABLE} -m nanobind.stubgen -q -i ${package} -m _core -o ${package}/_core.pyi)

# The module again, on the stable ABI, for the wheel that scripts/bundle makes. CMake finds only one
# Python for a folder, so this sets what nanobind reads of it.
function(ferry_abi3_module python)
  execute_process(COMMAND ${python} -c "import sysconfig; print(sysconfig.get_path('include'))"
    OUTPUT_VARIABLE Python_INCLUDE_DIRS OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  set(Python_VERSION 3.12)
  add_library(Python::SABIModule INTERFACE IMPORTED)
  set(CMAKE_EXPORT_COMPILE_COMMANDS OFF)  # clang-tidy has seen these sources.
  ferry_python_module(_core_abi3 STABLE_ABI NOSTRIP)
  set(folder ${CMAKE_CURRENT_BINARY_DIR}/abi3)
  set_target_properties(_core_abi3 PROPERTIES EXCLUDE_FROM_ALL ON LIBRARY_OUTPUT_DIRECTORY ${folder})
  add_custom_command(TARGET _core_abi3 POST_BUILD BYPRODUCTS ${folder}/_core.pyi VERBATIM
    COMMAND ${python} ${NB_DIR}/stubgen.py -q -i ${folder} -m _core -o ${folder}/_core.pyi)
endfunction()

set(TENSORFERRY_ABI3_PYTHON "" CACHE FILEPATH "Python 3.12 or later, for the target _core_abi3")
if(EXISTS "${TENSORFERRY_ABI3_PYTHON}")
  ferry_abi3_module(${TENSORFERRY_ABI3_PYTHON})
endif()

if(SKBUILD)
  add_custom_target(wheel_contents)
  add_dependencies(wheel_contents _core tensorferry_command)
  install(FILES ${package}/_core.pyi DESTINATION tensorferry)
  find_program(PATCHELF patchelf REQUIRED)
  install(CODE "execute_process(COMMAND_ERROR_IS_FATAL ANY COMMAND
    [[${Python_EXECUTABLE}]] [[${CMAKE_CURRENT_SOURCE_DIR}/carry_libraries.py]] [[${PATCHELF}]]
    [[$<TARGET_FILE:_core>]] [[$<TARGET_FILE:tensorferry_command>]]
    \"\${CMAKE_INSTALL_PREFIX}/tensorferry\")")
endif()
