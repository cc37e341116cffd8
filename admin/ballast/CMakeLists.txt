ballast_program(ballast SOURCES main.c parity_command.c supervisor.c LIBS hub router worker PkgConfig::jansson)
