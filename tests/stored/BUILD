exports_files(["c_api_1/fused_bn.h"])
