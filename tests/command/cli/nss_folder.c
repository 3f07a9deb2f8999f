// An NSS module for test_host_names.py. A host's addresses are the lines of $HOSTS_FOLDER/NAME.
#include <arpa/inet.h>
#include <errno.h>
#include <limits.h>
#include <netdb.h>
#include <nss.h>
#include <stdio.h>
#include <stdlib.h>

enum { kMaxAddresses = 4 };

// NSS's caller lends the memory for the answer.
struct Answer {
  char* aliases[1];
  char* list[kMaxAddresses + 1];
  struct in6_addr addresses[kMaxAddresses];
};

enum nss_status _nss_folder_gethostbyname2_r(const char* name, int family, struct hostent* host,
                                             char* buffer, size_t size, int* error,
                                             int* host_error) {
  if (size < sizeof(struct Answer)) {
    *error = ERANGE;
    *host_error = NETDB_INTERNAL;
    return NSS_STATUS_TRYAGAIN;
  }
  struct Answer* answer = (struct Answer*)buffer;
  *answer = (struct Answer){0};
  char path[PATH_MAX];
  snprintf(path, sizeof(path), "%s/%s", getenv("HOSTS_FOLDER"), name);
  int count = 0;
  FILE* file = fopen(path, "re");
  if (file != NULL) {
    for (char line[64]; count < kMaxAddresses && fscanf(file, "%63s", line) == 1;) {
      if (inet_pton(family, line, &answer->addresses[count]) != 1) continue;
      answer->list[count] = (char*)&answer->addresses[count];
      ++count;
    }
    fclose(file);
  }
  if (count == 0) {
    *error = ENOENT;
    *host_error = HOST_NOT_FOUND;
    return NSS_STATUS_NOTFOUND;
  }
  const int length = family == AF_INET ? sizeof(struct in_addr) : sizeof(struct in6_addr);
  *host = (struct hostent){(char*)name, answer->aliases, family, length, answer->list};
  return NSS_STATUS_SUCCESS;
}
