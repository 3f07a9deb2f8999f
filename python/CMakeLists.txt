find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir COMMAND_ERROR_IS_FATAL ANY
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

set(unity "${CMAKE_UNITY_BUILD}")
set(CMAKE_UNITY_BUILD OFF)  # For the library that nanobind makes of its own sources.
nanobind_add_module(_core NOMINSIZE NB_SUPPRESS_WARNINGS)
ferry_sources(_core native)
set_target_properties(_core PROPERTIES UNITY_BUILD "${unity}")
target_link_libraries(_core PRIVATE ferry_api absl::cleanup)
target_link_options(_core PRIVATE LINKER:--exclude-libs,ALL)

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
