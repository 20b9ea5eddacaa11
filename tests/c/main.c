#include "suite.h"

int main(int argc, char **argv) {
    Suite *suite = suite_create(argc > 0 ? argv[0] : "suite");
    TCase *tests = tcase_create("all");
    tcase_set_timeout(tests, 100);
    add_tests(tests);
    suite_add_tcase(suite, tests);
    SRunner *runner = srunner_create(suite);
    srunner_run_all(runner, CK_ENV);
    const bool passed = srunner_ntests_run(runner) > 0 && srunner_ntests_failed(runner) == 0;
    srunner_free(runner);
    return passed ? EXIT_SUCCESS : EXIT_FAILURE;
}
