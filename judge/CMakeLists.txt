add_library(steptape_judge STATIC judge.cc lineage.cc step_graph.cc)
steptape_layer(steptape_judge PUBLIC)
target_link_libraries(steptape_judge PUBLIC steptape_schema)
steptape_unity_build(steptape_judge)
