pkg_check_modules(llhttp QUIET IMPORTED_TARGET GLOBAL libllhttp)
if(llhttp_FOUND)
  add_library(llhttp ALIAS PkgConfig::llhttp)
elseif(EXISTS /usr/share/llhttp/llhttp.c)
  # Debian 12 ships llhttp only as generated sources, in node-llhttp.
  add_library(llhttp STATIC /usr/share/llhttp/api.c /usr/share/llhttp/http.c /usr/share/llhttp/llhttp.c)
  target_include_directories(llhttp SYSTEM PUBLIC /usr/share/include/llhttp)
  # Without it, version 8 allows spaces in a header's name, which a proxy in front may read differently.
  target_compile_definitions(llhttp PUBLIC LLHTTP_STRICT_MODE=1)
  target_compile_options(llhttp PRIVATE -w)
  set_target_properties(llhttp PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
else()
  message(FATAL_ERROR "llhttp is missing: install libllhttp-dev, or node-llhttp where that does not exist")
endif()

add_library(http STATIC conn.c exchange.c h1.c h2.c server.c tls.c)
target_link_libraries(http PUBLIC common PkgConfig::event
  PRIVATE llhttp PkgConfig::crypto PkgConfig::jansson PkgConfig::nghttp2 PkgConfig::ssl)
