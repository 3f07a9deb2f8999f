ferry_library(tensor LINKS ferry_base LibLZMA::LibLZMA)
