// The input transform of ops/precision.py's QuantisedWeight, for four channels. Used by linear.cu and gemv.cu.
struct InputTransform {
    Vec4<float> input_mean, smoothing_scale, weight_mean;

    __device__ void load_channels(const float* input_means, const float* smoothing_scales, const float* weight_means,
                                  int first_channel, int valid_count) {
        input_mean = load_vec4(input_means + first_channel, valid_count);
        smoothing_scale = load_vec4(smoothing_scales + first_channel, valid_count);
        weight_mean = load_vec4(weight_means + first_channel, valid_count);
    }

    // Return z = (x - input_mean) smoothing_scale, and add z . weight_mean to `shift`.
    __device__ Vec4<float> operator()(Vec4<float> x, float& shift) const {
        for (int i = 0; i < 4; i++) x.data[i] = (x.data[i] - input_mean.data[i]) * smoothing_scale.data[i];
        shift += dot(x, weight_mean);
        return x;
    }
};
