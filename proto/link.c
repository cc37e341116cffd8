#include "proto/link.h"

#include "common/buf.h"

#include <czmq.h>
#include <libgen.h>
#include <sys/un.h>

enum { REDIAL_MS = 20 };

/* ZeroMQ names a ROUTER's connections with a zero byte and a counter. */
enum { ROUTING_ID_BYTES = 1 + sizeof(link_peer) };

/* The monitor reports a lost connection by its descriptor, and each message tells the descriptor that it came on. */
typedef struct {
    link_peer peer;
    int fd; /* -1 once dropped, until that is reported. */
} connection;

struct link_end {
    bool listens;
    zsock_t *socket, *monitor;
    VEC(connection) connections;
};

static bool check_address(const char *address, errmsg *err) {
    static const char scheme[] = "ipc://";
    if (strncmp(address, scheme, sizeof scheme - 1) != 0)
        return err_set(err, "the link address '%s' is not supported; use ipc://PATH", address);
    const char *path = address + sizeof scheme - 1;
    if (!*path || *path == '@' || *path == '*') return err_set(err, "the link address '%s' names no file", address);
    struct sockaddr_un limit;
    if (strlen(path) >= sizeof limit.sun_path)
        return err_set(err, "the link's path is over %zu bytes long: %s", sizeof limit.sun_path - 1, path);
    memcpy(limit.sun_path, path, strlen(path) + 1);
    const char *folder = dirname(limit.sun_path);
    struct stat about;
    if (stat(folder, &about)) return err_set(err, "the link's folder %s: %s", folder, strerror(errno));
    if (about.st_uid != geteuid() || about.st_mode & (S_IRWXG | S_IRWXO))
        return err_set(err, "the link's folder %s must belong to this user and have mode 700", folder);
    return true;
}

static bool watch_for_drops(link_end *end) {
    char address[64];
    snprintf(address, sizeof address, "inproc://monitor-%d-%p", zsock_fd(end->socket), (void *)end);
    if (zmq_socket_monitor(zsock_resolve(end->socket), address, ZMQ_EVENT_DISCONNECTED)) return false;
    if (!(end->monitor = zsock_new(ZMQ_PAIR))) return false;
    zsock_set_rcvhwm(end->monitor, 0);
    return zsock_connect(end->monitor, "%s", address) == 0;
}

static bool attach(link_end *end, const char *address) {
    zsock_set_sndhwm(end->socket, 0);
    zsock_set_rcvhwm(end->socket, 0);
    zsock_set_maxmsgsize(end->socket, LINK_MAX_MESSAGE_BYTES);
    if (end->listens) {
        zsock_set_router_mandatory(end->socket, 1);
        return zsock_bind(end->socket, "%s", address) >= 0;
    }
    zsock_set_immediate(end->socket, 1); /* What was meant for one router never reaches its successor. */
    zsock_set_reconnect_ivl(end->socket, REDIAL_MS);
    return zsock_connect(end->socket, "%s", address) == 0;
}

static link_end *link_new(const char *address, bool listens, errmsg *err) {
    if (!check_address(address, err)) return NULL;
    zsys_handler_set(NULL);
    link_end *end = mem_zalloc(1, sizeof *end);
    end->listens = listens;
    end->socket = zsock_new(listens ? ZMQ_ROUTER : ZMQ_DEALER);
    if (end->socket && watch_for_drops(end) && attach(end, address)) return end;
    err_set(err, "cannot %s %s: %s", listens ? "listen on" : "dial", address, zmq_strerror(errno));
    link_free(end);
    return NULL;
}

link_end *link_listen(const char *address, errmsg *err) { return link_new(address, true, err); }
link_end *link_dial(const char *address, errmsg *err) { return link_new(address, false, err); }

void link_free(link_end *end) {
    if (!end) return;
    /* ZeroMQ's own thread would block on reporting to a monitor that nobody reads. */
    if (end->socket) zmq_socket_monitor(zsock_resolve(end->socket), NULL, 0);
    zsock_destroy(&end->socket);
    zsock_destroy(&end->monitor);
    free(end->connections.at);
    free(end);
}

static bool send_frame(link_end *end, zmq_msg_t *frame, int flags) {
    void *socket = zsock_resolve(end->socket);
    while (zmq_msg_send(frame, socket, flags | ZMQ_DONTWAIT) < 0)
        if (errno != EINTR) return false;
    return true;
}

/* Takes the body. */
static bool send_body(link_end *end, link_peer to, zmq_msg_t *body) {
    bool sent = true;
    if (end->listens) {
        zmq_msg_t id;
        CHECK(zmq_msg_init_size(&id, ROUTING_ID_BYTES) == 0);
        char *bytes = zmq_msg_data(&id);
        bytes[0] = 0;
        memcpy(bytes + 1, &to, sizeof to);
        sent = send_frame(end, &id, ZMQ_SNDMORE);
        zmq_msg_close(&id);
    }
    sent = sent && send_frame(end, body, 0);
    zmq_msg_close(body);
    return sent;
}

bool link_send(link_end *end, link_peer to, const ProtobufCMessage *message) {
    zmq_msg_t body;
    CHECK(zmq_msg_init_size(&body, protobuf_c_message_get_packed_size(message)) == 0);
    protobuf_c_message_pack(message, zmq_msg_data(&body));
    return send_body(end, to, &body);
}

bool link_send_packed(link_end *end, link_peer to, const void *bytes, size_t n_bytes) {
    zmq_msg_t body;
    CHECK(zmq_msg_init_size(&body, n_bytes) == 0);
    memcpy(zmq_msg_data(&body), bytes, n_bytes);
    return send_body(end, to, &body);
}

static bool receive_frame(zsock_t *socket, zmq_msg_t *frame) {
    while (zmq_msg_recv(frame, zsock_resolve(socket), ZMQ_DONTWAIT) < 0)
        if (errno != EINTR) return false;
    return true;
}

static void note_connection(link_end *end, link_peer peer, int fd) {
    for (size_t i = 0; i < end->connections.n; i++)
        if (end->connections.at[i].peer == peer) return;
    vec_push(&end->connections, (connection){peer, fd});
}

static bool receive_drop(link_end *end, zmq_msg_t *frame, link_event *event) {
    /* An event is a frame of 16 bits of kind and 32 of descriptor, then a frame with the address. */
    while (receive_frame(end->monitor, frame)) {
        if (!zmq_msg_more(frame)) continue;
        int32_t fd;
        memcpy(&fd, (const char *)zmq_msg_data(frame) + sizeof(uint16_t), sizeof fd);
        if (!end->listens) vec_push(&end->connections, (connection){LINK_ROUTER, fd});
        for (size_t i = 0; i < end->connections.n; i++)
            if (end->connections.at[i].fd == fd) end->connections.at[i].fd = -1;
    }
    for (size_t i = 0; i < end->connections.n; i++)
        if (end->connections.at[i].fd < 0) {
            *event = (link_event){.kind = LINK_DROPPED, .peer = end->connections.at[i].peer};
            end->connections.at[i] = end->connections.at[--end->connections.n];
            return true;
        }
    return false;
}

static bool receive_message(link_end *end, zmq_msg_t *frame, link_event *event) {
    if (!receive_frame(end->socket, frame)) return false;
    *event = (link_event){.kind = LINK_GARBLED};
    bool framed = true;
    if (end->listens) {
        framed = zmq_msg_size(frame) == ROUTING_ID_BYTES;
        if (framed) memcpy(&event->peer, (const char *)zmq_msg_data(frame) + 1, sizeof event->peer);
        CHECK(receive_frame(end->socket, frame)); /* The parts of a message arrive together. */
        if (framed) note_connection(end, event->peer, zmq_msg_get(frame, ZMQ_SRCFD));
    }
    while (zmq_msg_more(frame) && receive_frame(end->socket, frame)) framed = false;
    if (!framed) return true;
    const ProtobufCMessageDescriptor *type = end->listens ? &pb__to_router__descriptor : &pb__to_worker__descriptor;
    event->message = protobuf_c_message_unpack(type, NULL, zmq_msg_size(frame), zmq_msg_data(frame));
    if (event->message) event->kind = LINK_MESSAGE;
    return true;
}

bool link_receive(link_end *end, link_event *event) {
    zmq_msg_t frame;
    zmq_msg_init(&frame);
    /* Drops come first, before a new connection's message can claim the same descriptor. */
    bool received = receive_drop(end, &frame, event) || receive_message(end, &frame, event);
    zmq_msg_close(&frame);
    return received;
}

void link_message_free(ProtobufCMessage *message) { protobuf_c_message_free_unpacked(message, NULL); }

void link_poll_items(link_end *end, zmq_pollitem_t items[LINK_N_POLL_ITEMS]) {
    zsock_t *sockets[LINK_N_POLL_ITEMS] = {end->socket, end->monitor};
    for (int i = 0; i < LINK_N_POLL_ITEMS; i++)
        items[i] =
            (zmq_pollitem_t){.socket = zsock_resolve(sockets[i]), .fd = zsock_fd(sockets[i]), .events = ZMQ_POLLIN};
}
