/* Declarations shared by the Check suites. */
#ifndef SUITE_H
#define SUITE_H

#include <check.h>
#include <stdlib.h>
#include <string.h>

#include "calls.h"

/* Each suite defines this function, and main.c runs the tests that it adds. */
void add_tests(TCase *tests);

#define COUNT(array) ((int)(sizeof(array) / sizeof((array)[0])))

#define ASSERT_OK(call, status) ck_assert_msg((status) == KM_OK, "%s", (call)->error.message)

#define ASSERT_FAILS(call, status, expected, text)                                                 \
    do {                                                                                           \
        ck_assert_str_eq(km_status_name(status), km_status_name(expected));                        \
        ck_assert_msg(strstr((call)->error.message, text), "no \"%s\" in \"%s\"", text,            \
                      (call)->error.message);                                                      \
    } while (0)

#endif
