/* Calls `run` (km_run) `call_count` times, so that a tiny kernel is timed without Python's
 * overhead. */
typedef int run_function(const void *plan, void *const *data, const void *context, void *error);

int repeat_run(run_function *run, const void *plan, void *const *data, const void *context,
               int call_count) {
    int status = 0;
    for (int i = 0; i < call_count; i++) {
        status |= run(plan, data, context, 0);
    }
    return status;
}
