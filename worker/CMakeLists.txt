ferry_library(worker LINKS ferry_jobs)
