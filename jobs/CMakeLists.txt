ferry_library(jobs LINKS ferry_graph ferry_formats)
