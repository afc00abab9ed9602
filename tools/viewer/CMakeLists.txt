pkg_check_modules(HTTPLIB REQUIRED IMPORTED_TARGET cpp-httplib)
find_program(NPM npm REQUIRED)

# The page is bundled in the build folder, with only the packages that this takes.
set(web ${CMAKE_CURRENT_SOURCE_DIR}/web)
set(bundle ${CMAKE_CURRENT_BINARY_DIR}/web)
set(modules ${bundle}/node_modules)
file(MAKE_DIRECTORY ${bundle})
file(GLOB_RECURSE page_sources CONFIGURE_DEPENDS ${web}/src/*)
add_custom_command(
  OUTPUT ${bundle}/licenses.txt
  COMMAND ${CMAKE_COMMAND} -E copy ${web}/package.json ${web}/package-lock.json .
  COMMAND ${NPM} ci --omit=dev --ignore-scripts --prefer-offline --no-audit --no-fund --loglevel=error
  COMMAND ${CMAKE_COMMAND} -E cat ${modules}/preact/LICENSE ${modules}/uplot/LICENSE > licenses.txt
  DEPENDS ${web}/package.json ${web}/package-lock.json
  WORKING_DIRECTORY ${bundle}
  COMMENT "Installing the viewer's packages")
add_custom_command(
  OUTPUT ${bundle}/app.js ${bundle}/app.css
  COMMAND ${CMAKE_COMMAND} -E env NODE_PATH=${modules} ${modules}/.bin/esbuild ${web}/src/app.tsx --bundle --minify
    --format=esm --target=es2022 --log-level=warning --outdir=.
  DEPENDS ${bundle}/licenses.txt ${web}/tsconfig.json ${page_sources}
  WORKING_DIRECTORY ${bundle}
  COMMENT "Bundling the viewer's page")

add_library(steptape_viewer STATIC
  analysis_routes.cc assets.cc compare_route.cc pair_routes.cc question.cc report_page.cc report_pictures.cc
  run_routes.cc server.cc shelf.cc step_routes.cc tensor_routes.cc)
target_link_libraries(steptape_viewer PUBLIC steptape_present PRIVATE steptape_convert PkgConfig::HTTPLIB)
set_source_files_properties(assets.cc PROPERTIES
  COMPILE_DEFINITIONS STEPTAPE_BUNDLE="${bundle}"
  OBJECT_DEPENDS "${bundle}/app.js;${bundle}/app.css;${bundle}/licenses.txt")
steptape_unity_build(steptape_viewer)
