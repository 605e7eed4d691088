extern "C" __global__ void __launch_bounds__(64) net_kernel0(float* __restrict__ buffer, float* __restrict__ buffer_1, float* __restrict__ buffer_2, int batch) {
  int item = ((((int)blockIdx.x) * 64) + ((int)threadIdx.x));
  if (item < (batch * 2)) {
    int digit = ((int)(((uint)item) % ((uint)2)));
    int rest = ((int)(((uint)item) / ((uint)2)));
    alignas(16) float total_ptr[1];
    total_ptr[0] = -CUDART_INF_F;
    alignas(16) float operand_ptr[4];
    int at = (rest * 2);
    float* memory = ((float*)(&(buffer_1[at])));
    *(float2*)(operand_ptr + 0) = *(float2*)(memory + 0);
    alignas(16) float operand_ptr_1[4];
    float* memory_1 = ((float*)(&(buffer_2[digit])));
    #pragma unroll
    for (int i = 0; i < 2; ++i) {
      operand_ptr_1[i] = memory_1[(i * 2)];
    }
    #pragma unroll
    for (int tap = 0; tap < 2; ++tap) {
      float v = (operand_ptr[tap] + operand_ptr_1[tap]);
      float v_1 = tropc_maximum(total_ptr[0], v);
      total_ptr[0] = v_1;
    }
    alignas(16) float result_ptr[1];
    result_ptr[0] = total_ptr[0];
    int at_1 = ((rest * 2) + digit);
    float* memory_2 = ((float*)(&(buffer[at_1])));
    memory_2[0] = result_ptr[0];
  }
}

