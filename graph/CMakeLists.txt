ferry_library(graph LINKS ferry_runtime ${CMAKE_DL_LIBS})
