# Defines UCX::UCX. Clusters bring their own UCX: -DUCX_ROOT=DIR chooses it.

if(NOT "${UCX_ROOT}" STREQUAL "${UCX_ROOT_SEARCHED}")
  foreach(cached UCX_INCLUDE_DIR UCX_UCP_LIBRARY UCX_UCS_LIBRARY UCX_UCM_LIBRARY)
    unset(${cached} CACHE)
  endforeach()
  set(UCX_ROOT_SEARCHED "${UCX_ROOT}" CACHE INTERNAL "")
endif()
if(UCX_ROOT)
  # A mistyped root must not quietly give the system's UCX.
  set(where PATHS ${UCX_ROOT} PATH_SUFFIXES include lib lib64 lib/${CMAKE_LIBRARY_ARCHITECTURE}
            NO_DEFAULT_PATH)
endif()
find_path(UCX_INCLUDE_DIR ucp/api/ucp.h ${where})
find_library(UCX_UCP_LIBRARY ucp ${where})
find_library(UCX_UCS_LIBRARY ucs ${where})
find_library(UCX_UCM_LIBRARY ucm ${where})

if(UCX_INCLUDE_DIR)
  file(STRINGS ${UCX_INCLUDE_DIR}/ucp/api/ucp_version.h lines REGEX "define UCP_API_M[A-Z]+ ")
  string(REGEX MATCHALL "[0-9]+" numbers "${lines}")
  list(JOIN numbers . UCX_VERSION)
endif()

include(FindPackageHandleStandardArgs)
find_package_handle_standard_args(UCX
  REQUIRED_VARS UCX_UCP_LIBRARY UCX_UCS_LIBRARY UCX_UCM_LIBRARY UCX_INCLUDE_DIR
  VERSION_VAR UCX_VERSION)

if(UCX_FOUND AND NOT TARGET UCX::UCX)
  # The root may hold other versions of our other dependencies, so only UCX's own headers are shown.
  set(headers ${PROJECT_BINARY_DIR}/ucx/include)
  file(MAKE_DIRECTORY ${headers})
  foreach(part ucm ucp ucs uct)
    file(CREATE_LINK ${UCX_INCLUDE_DIR}/${part} ${headers}/${part} SYMBOLIC)
  endforeach()
  add_library(UCX::UCX INTERFACE IMPORTED)
  target_include_directories(UCX::UCX INTERFACE ${headers})
  target_link_libraries(UCX::UCX INTERFACE ${UCX_UCP_LIBRARY} ${UCX_UCS_LIBRARY} ${UCX_UCM_LIBRARY})
endif()
