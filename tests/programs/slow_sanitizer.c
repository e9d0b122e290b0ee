/* Link this into a program, and AddressSanitizer takes as long over its report as it does for a large one. */
#include <time.h>

void __asan_on_error(void) {
    for (time_t end = time(NULL) + 3; time(NULL) < end;) {}
}
