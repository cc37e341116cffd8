/* ballast: the server's command line. */
#include "admin/ballast/parity_command.h"
#include "admin/ballast/supervisor.h"
#include "common/log.h"
#include "common/util.h"
#include "model/checkpoint/hub.h"

#include <stdlib.h>
#include <string.h>

enum { EXIT_USAGE = 2 };

typedef struct {
    const char *name, *usage, *summary;
    bool routes, works, compares;
} command;

static const command commands[] = {
    {"serve", "[MODEL] [options]", "Serve a model: start a router and a worker, and restart either if it dies.",
     .routes = true, .works = true},
    {"router", "--link ADDRESS [options]", "Run only the router, which takes HTTP requests.", .routes = true},
    {"worker", "[MODEL] --router ADDRESS [options]", "Run only a worker, which computes for a router.", .works = true},
    {"parity", "[MODEL] --reference FILE [options]", "Compare a model's logits with a reference file.", .works = true,
     .compares = true},
};

static const option router_link[] = {
    {"link", OPTION_TEXT, 0, "ADDRESS", "Where workers dial: ipc://PATH, in a folder private to this user.", 0, 0},
    {0},
};
static const option worker_link[] = {
    {"router", OPTION_TEXT, 0, "ADDRESS", "The router's --link.", 0, 0},
    {0},
};

static void print_commands(FILE *out) {
    fputs("Ballast, an LLM server.\n\nUsage: ballast COMMAND [options]\n\n", out);
    for (size_t i = 0; i < COUNT_OF(commands); i++) fprintf(out, "  %-8s%s\n", commands[i].name, commands[i].summary);
    fputs("\n'ballast COMMAND --help' lists a command's options; 'ballast --version' prints the version.\n", out);
}

static void print_help(const command *c, const option_group *groups) {
    printf("Usage: ballast %s %s\n\n%s\n", c->name, c->usage, c->summary);
    if (c->works)
        printf("MODEL is a folder, a GGUF file, or a Hugging Face id: OWNER/NAME, or OWNER/NAME:Q4_K_M for GGUF.\n"
               "Default: %s.\n",
               worker_defaults.model);
    options_help(groups, stdout);
}

static int usage_error(const command *c, const char *text) {
    fprintf(stderr, "ballast %s: %s\nSee 'ballast %s --help'.\n", c->name, text, c->name);
    return EXIT_USAGE;
}

/* The model is fetched once, so that a restarted worker loads the same files whatever the hub says by then. */
static int run_with_model(const command *c, const router_config *router, worker_config *worker) {
    errmsg err;
    hub_files which = worker->load_format == LOAD_DUMMY ? HUB_NO_WEIGHTS : HUB_ALL_FILES;
    char *folder = hub_resolve(worker->model, worker->revision, which, &err);
    if (!folder) {
        log_error("%s", err.text);
        return EXIT_FAILURE;
    }
    if (strcmp(folder, worker->model) != 0) log_info("%s: its files are in %s", worker->model, folder);
    worker->folder = folder;
    int status = c->routes ? supervise(router, worker) : run_worker(worker, router->link);
    free(folder);
    return status;
}

static int check_parity(const command *c, const parity_config *parity, const worker_config *worker) {
    if (!parity->reference) return usage_error(c, "--reference is required");
    if (worker->speculation > SPECULATION_OFF)
        return usage_error(c, "--speculation does not apply: nothing is drafted");
    if (worker->load_format == LOAD_DUMMY) return usage_error(c, "--load-format dummy has no weights to compare");
    return run_parity(parity, *worker);
}

static int run_command(const command *c, int argc, char **argv) {
    router_config router = router_defaults;
    worker_config worker = worker_defaults;
    parity_config parity = parity_defaults;
    bool alone = c->routes != c->works && !c->compares;
    option_group groups[5] = {0}, *next = groups;
    if (alone) *next++ = (option_group){"Link", c->routes ? router_link : worker_link, &router.link};
    if (c->compares) *next++ = (option_group){"Parity", parity_options, &parity};
    if (c->routes) *next++ = (option_group){"Router", router_options, &router};
    if (c->works) *next++ = (option_group){"Worker", worker_options, &worker};
    *next = (option_group){"Log", log_options, &log_settings};

    errmsg err;
    option_rest rest;
    if (!options_parse(groups, argc, argv, &rest, &err)) return usage_error(c, err.text);
    if (rest.help) {
        router = router_defaults;
        worker = worker_defaults;
        parity = parity_defaults;
        print_help(c, groups);
        return EXIT_SUCCESS;
    }
    if (rest.n_words > c->works) {
        err_set(&err, "unexpected argument '%s'", rest.words[c->works]);
        return usage_error(c, err.text);
    }
    if (alone && !router.link) return usage_error(c, c->routes ? "--link is required" : "--router is required");
    if (rest.n_words) worker.model = rest.words[0];
    if (c->compares) return check_parity(c, &parity, &worker);
    if (c->routes && !router_prepare(&router, &err)) {
        log_error("%s", err.text);
        return EXIT_FAILURE;
    }
    int status = c->works ? run_with_model(c, &router, &worker) : run_router(&router);
    router_release(&router);
    return status;
}

int main(int argc, char **argv) {
    const char *first = argc > 1 ? argv[1] : "";
    for (size_t i = 0; i < COUNT_OF(commands); i++)
        if (!strcmp(first, commands[i].name)) return run_command(&commands[i], argc - 1, argv + 1);
    if (!strcmp(first, "--version")) {
        puts("ballast " BALLAST_VERSION);
        return EXIT_SUCCESS;
    }
    bool asked = !strcmp(first, "--help") || !strcmp(first, "-h") || !strcmp(first, "help");
    if (!asked && *first) fprintf(stderr, "ballast: unknown command '%s'\n\n", first);
    print_commands(asked ? stdout : stderr);
    return asked ? EXIT_SUCCESS : EXIT_USAGE;
}
