// Loads an export as TF Serving does, and runs each signature on serialised TensorProtos.
// Usage: load_saved_model FOLDER TENSOR_FOLDER SIGNATURE...
// Each input is read from the file SIGNATURE.NAME, and each output is written likewise.
#include <fstream>
#include <iostream>

#include "tensorflow/cc/saved_model/loader.h"

namespace tf = tensorflow;

int run(const tf::SavedModelBundle& bundle, const std::string& folder, const std::string& name) {
  const auto& signature = bundle.GetSignatures().at(name);
  const std::string prefix = folder + "/" + name + ".";
  std::vector<std::pair<std::string, tf::Tensor>> feeds;
  for (const auto& [key, info] : signature.inputs()) {
    std::ifstream file(prefix + key, std::ios::binary);
    tf::TensorProto proto;
    tf::Tensor input;
    if (!proto.ParseFromIstream(&file) || !input.FromProto(proto)) return 2;
    feeds.emplace_back(info.name(), input);
  }

  std::vector<std::string> keys, names;
  for (const auto& [key, info] : signature.outputs()) {
    keys.push_back(key);
    names.push_back(info.name());
  }
  std::vector<tf::Tensor> outputs;
  auto status = bundle.session->Run(feeds, names, {}, &outputs);
  if (!status.ok()) return std::cerr << status.message(), 1;

  for (size_t i = 0; i < outputs.size(); ++i) {
    tf::TensorProto result;
    outputs[i].AsProtoField(&result);
    std::ofstream out(prefix + keys[i], std::ios::binary);
    result.SerializeToOstream(&out);
  }
  return 0;
}

int main(int argc, char** argv) {
  if (argc < 4) return 2;
  tf::SavedModelBundle bundle;
  auto status = tf::LoadSavedModel({}, {}, argv[1], {"serve"}, &bundle);
  if (!status.ok()) return std::cerr << status.message(), 1;
  for (int i = 3; i < argc; ++i) {
    if (int failure = run(bundle, argv[2], argv[i])) return failure;
  }
}
