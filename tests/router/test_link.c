#include "common/mem.h"
#include "proto/link.h"
#include "tests/test.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

static char folder[] = "/tmp/ballast-link-XXXXXX", address[64];

static link_event next_event(link_end *end) {
    zmq_pollitem_t items[LINK_N_POLL_ITEMS];
    link_poll_items(end, items);
    link_event event;
    while (!link_receive(end, &event)) assert_true(zmq_poll(items, LINK_N_POLL_ITEMS, 10000) > 0);
    return event;
}

static bool send_number(link_end *worker, uint64_t number) {
    Pb__CacheReset reset = PB__CACHE_RESET__INIT;
    reset.id = number;
    Pb__ToRouter message = PB__TO_ROUTER__INIT;
    message.body_case = PB__TO_ROUTER__BODY_CACHE_RESET;
    message.cache_reset = &reset;
    return link_send(worker, LINK_ROUTER, &message.base);
}

static link_peer expect_number(link_end *router, uint64_t number) {
    link_event event = next_event(router);
    assert_int_equal(event.kind, LINK_MESSAGE);
    assert_int_equal(event.to_router->cache_reset->id, number);
    link_message_free(event.message);
    return event.peer;
}

static link_peer greet(link_end *worker, link_end *router) {
    for (int tries = 0; !send_number(worker, 7); tries++) {
        assert_true(tries < 10000);
        usleep(1000);
    }
    return expect_number(router, 7);
}

TEST(a_backlog_arrives_whole_and_in_order) {
    errmsg err;
    link_end *router = link_listen(address, &err), *worker = link_dial(address, &err);
    greet(worker, router);
    for (uint64_t i = 0; i < 20000; i++) assert_true(send_number(worker, i));
    for (uint64_t i = 0; i < 20000; i++) expect_number(router, i);
    assert_true(link_send_packed(worker, LINK_ROUTER, "\x0a\xff", 2));
    assert_int_equal(next_event(router).kind, LINK_GARBLED);
    link_free(worker);
    link_free(router);
}

TEST(a_router_learns_which_worker_dropped) {
    errmsg err;
    link_end *router = link_listen(address, &err), *stays = link_dial(address, &err);
    link_peer staying = greet(stays, router);
    for (int round = 0; round < 5; round++) {
        link_end *goes = link_dial(address, &err);
        link_peer going = greet(goes, router);
        assert_int_not_equal(going, staying);
        link_free(goes);
        link_event event = next_event(router);
        assert_int_equal(event.kind, LINK_DROPPED);
        assert_int_equal(event.peer, going);
    }
    assert_true(link_send_packed(router, staying, "", 0));
    assert_false(link_send_packed(router, staying + 1000, "", 0));
    link_free(stays);
    link_free(router);
}

TEST(a_worker_outlives_its_router) {
    errmsg err;
    link_end *worker = link_dial(address, &err);
    assert_false(send_number(worker, 1));
    for (int round = 0; round < 2; round++) {
        link_end *router = link_listen(address, &err);
        greet(worker, router);
        link_free(router);
        assert_int_equal(next_event(worker).kind, LINK_DROPPED);
        for (int tries = 0; send_number(worker, 1); tries++) {
            assert_true(tries < 10000);
            usleep(1000);
        }
    }
    link_free(worker);
}

static void expect_refusal(const char *given, const char *words) {
    errmsg err;
    assert_null(link_listen(given, &err));
    assert_non_null(strstr(err.text, words));
    assert_null(link_dial(given, &err));
}

TEST(only_private_files_are_addresses) {
    expect_refusal("tcp://127.0.0.1:0", "'tcp://127.0.0.1:0' is not supported");
    expect_refusal("ipc://@ballast-test", "names no file");
    char *too_long = mem_printf("%s%0200d", address, 0), *missing = mem_printf("%s-absent/link", address);
    expect_refusal(too_long, "bytes long");
    expect_refusal(missing, "No such file");
    assert_int_equal(chmod(folder, 0750), 0);
    expect_refusal(address, "mode 700");
    assert_int_equal(chmod(folder, 0700), 0);
    free(too_long);
    free(missing);
}

/* ZeroMQ closes a listener in the background, so a test that reused an address could reach the last one's router. */
static int new_address(void **state __attribute__((unused))) {
    static int n_made;
    snprintf(address, sizeof address, "ipc://%s/link%d", folder, n_made++);
    return 0;
}

static int remove_address(void **state __attribute__((unused))) {
    unlink(address + strlen("ipc://"));
    return 0;
}

int main(void) {
    CHECK(mkdtemp(folder));
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup_teardown(a_backlog_arrives_whole_and_in_order, new_address, remove_address),
        cmocka_unit_test_setup_teardown(a_router_learns_which_worker_dropped, new_address, remove_address),
        cmocka_unit_test_setup_teardown(a_worker_outlives_its_router, new_address, remove_address),
        cmocka_unit_test_setup_teardown(only_private_files_are_addresses, new_address, remove_address),
    };
    int failures = cmocka_run_group_tests(tests, NULL, NULL);
    rmdir(folder);
    return failures;
}
