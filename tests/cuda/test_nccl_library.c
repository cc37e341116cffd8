/* Our declarations of NCCL against its own header, and the loader against the real library. It needs no card. */
#include "tests/test.h"

#include "kernels/cuda/nccl_library.h"

#include <nccl.h>
#include <stdlib.h>
#include <string.h>

#define SAME_TYPE(name) __builtin_types_compatible_p(__typeof__(((nccl_calls *)0)->name), __typeof__(&nccl##name))

TEST(the_declarations_are_nccls) {
    assert_true(SAME_TYPE(CommAbort) && SAME_TYPE(AllGather) && SAME_TYPE(AllReduce) && SAME_TYPE(Send) &&
                SAME_TYPE(Recv) && SAME_TYPE(GroupStart) && SAME_TYPE(GroupEnd) && SAME_TYPE(GetErrorString) &&
                SAME_TYPE(GetLastError));
    assert_true(__builtin_types_compatible_p(__typeof__(ncclGetUniqueId), nccl_result(ncclUniqueId *)));
    assert_true(
        __builtin_types_compatible_p(__typeof__(ncclCommInitRank), nccl_result(nccl_comm *, int, ncclUniqueId, int)));
    assert_int_equal(sizeof(nccl_id), sizeof(ncclUniqueId));
    assert_int_equal(ncclSuccess, 0);
    assert_int_equal(NCCL_TYPE_BYTE, ncclUint8);
    assert_int_equal(NCCL_TYPE_WORD, ncclUint32);
    assert_int_equal(NCCL_OP_SUM, ncclSum);
}

TEST(it_loads_and_keeps_a_users_settings) {
    nccl_calls nccl;
    errmsg err;
    unsetenv("NCCL_SOCKET_IFNAME");
    setenv("NCCL_ALGO", "Tree", true);
    if (!nccl_library_load(&nccl, &err)) fail_msg("%s", err.text);
    assert_string_equal(nccl.GetErrorString(ncclSuccess), "no error");
    assert_string_equal(getenv("NCCL_SOCKET_IFNAME"), "lo");
    assert_string_equal(getenv("NCCL_ALGO"), "Tree");
}

TEST(too_little_shared_memory_is_refused) {
    errmsg err;
    assert_false(nccl_library_has_room(1 << 30, &err));
    assert_non_null(strstr(err.text, "--shm-size"));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_declarations_are_nccls),
        cmocka_unit_test(it_loads_and_keeps_a_users_settings),
        cmocka_unit_test(too_little_shared_memory_is_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
