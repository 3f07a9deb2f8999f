ferry_library(control LINKS ferry_formats ferry_services OpenSSL::SSL PkgConfig::Libevent SQLite::SQLite3)
