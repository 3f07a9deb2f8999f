# A user's project. test_install.py puts the example's source beside it.
cmake_minimum_required(VERSION 3.22)
project(outside CXX)

find_package(tensorferry 0.1 REQUIRED)
add_executable(send_receive send_receive.cc)
target_link_libraries(send_receive PRIVATE tensorferry::tensorferry)
