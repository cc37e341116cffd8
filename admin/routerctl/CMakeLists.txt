ballast_program(routerctl
  SOURCES bench.c bench_load.c bench_prompts.c bench_report.c chat.c client.c completion.c drafts.c main.c status.c
          terminal.c
  LIBS common PkgConfig::curl PkgConfig::event PkgConfig::jansson PkgConfig::utf8proc)
