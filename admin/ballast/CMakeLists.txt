ballast_program(ballast SOURCES main.c supervisor.c LIBS hub router worker)
