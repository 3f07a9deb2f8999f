add_executable(send_receive send_receive.cc)
target_link_libraries(send_receive PRIVATE tensorferry::tensorferry)
