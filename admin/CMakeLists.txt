add_subdirectory(ballast)
add_subdirectory(routerctl)
