# What `cmake --install` and CPack deliver.
include(GNUInstallDirs)
include(CMakePackageConfigHelpers)

# Relative, so that the tree can be moved. A UCX or gRPC outside the system's folders stays found.
file(RELATIVE_PATH bin_to_lib ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
set_target_properties(tensorferry_command PROPERTIES INSTALL_RPATH $ORIGIN/${bin_to_lib})
set_target_properties(tensorferry tensorferry_command PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)

install(TARGETS tensorferry EXPORT tensorferry INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(TARGETS tensorferry_command)
install(DIRECTORY include/tensorferry TYPE INCLUDE)
install(DIRECTORY deploy examples DESTINATION ${CMAKE_INSTALL_DATADIR}/tensorferry
        USE_SOURCE_PERMISSIONS PATTERN __pycache__ EXCLUDE PATTERN CMakeLists.txt EXCLUDE)
install(DIRECTORY deploy/systemd/ DESTINATION lib/systemd/system FILES_MATCHING PATTERN *.service)
install(DIRECTORY docs TYPE DOC)
install(FILES CHANGELOG.md LICENSE README.md TYPE DOC)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/tensorferry)
install(EXPORT tensorferry NAMESPACE tensorferry:: FILE targets.cmake DESTINATION ${package_dir})
write_basic_package_version_file(tensorferry-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES cmake/tensorferry-config.cmake ${PROJECT_BINARY_DIR}/tensorferry-config-version.cmake
        DESTINATION ${package_dir})

file(RELATIVE_PATH lib_to_include ${CMAKE_INSTALL_FULL_LIBDIR} ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(cmake/tensorferry.pc.in tensorferry.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/tensorferry.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)

if(NOT PROJECT_IS_TOP_LEVEL)
  return()
endif()
set(CPACK_GENERATOR DEB TGZ)
set(CPACK_PACKAGE_CONTACT "The Tensorferry project")
set(CPACK_PACKAGE_DESCRIPTION
    "The tensorferry command, the C++ library with its headers, and files for deploying it.")
set(CPACK_PACKAGE_FILE_NAME tensorferry-${PROJECT_VERSION}-linux-${CMAKE_SYSTEM_PROCESSOR})
set(CPACK_STRIP_FILES ON)
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION net)
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
set(CPACK_DEBIAN_PACKAGE_RECOMMENDS "libibverbs1, ibverbs-providers")  # Opened at run time.
set(CPACK_DEBIAN_PACKAGE_SUGGESTS libabsl-dev)
include(CPack)
