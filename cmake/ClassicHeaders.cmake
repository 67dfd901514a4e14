# Caffe has a header for each layer, and a few more that programs name. They are generated, since
# each only includes one of ours and perhaps names a class.

function(classic_header path includes)
  set(text "#pragma once\n#include \"caffe/${includes}\"\n")
  foreach(type ${ARGN})
    string(APPEND text "namespace caffe {\nCAFFE_BUILTIN_LAYER(${type});\n}\n")
  endforeach()
  file(CONFIGURE OUTPUT ${generated}/caffe/${path} CONTENT "${text}")
endfunction()

set(layers
    absval:AbsVal accuracy:Accuracy argmax:ArgMax batch_norm:BatchNorm batch_reindex:BatchReindex
    bias:Bias bnll:BNLL clip:Clip concat:Concat contrastive_loss:ContrastiveLoss conv:Convolution
    crop:Crop data:Data deconv:Deconvolution dropout:Dropout dummy_data:DummyData eltwise:Eltwise
    elu:ELU embed:Embed euclidean_loss:EuclideanLoss exp:Exp filter:Filter flatten:Flatten
    hdf5_data:HDF5Data hinge_loss:HingeLoss im2col:Im2col
    image_data:ImageData infogain_loss:InfogainLoss inner_product:InnerProduct input:Input log:Log
    lrn:LRN lstm:LSTM:LSTMUnit multinomial_logistic_loss:MultinomialLogisticLoss mvn:MVN
    parameter:Parameter pooling:Pooling power:Power prelu:PReLU reduction:Reduction relu:ReLU
    reshape:Reshape rnn:RNN scale:Scale sigmoid:Sigmoid
    sigmoid_cross_entropy_loss:SigmoidCrossEntropyLoss silence:Silence slice:Slice softmax:Softmax
    softmax_loss:SoftmaxWithLoss split:Split spp:SPP swish:Swish tanh:TanH threshold:Threshold
    tile:Tile window_data:WindowData)
foreach(layer ${layers})
  string(REPLACE ":" ";" types ${layer})
  list(POP_FRONT types file)
  classic_header(layers/${file}_layer.hpp builtin_layers.hpp ${types})
endforeach()

classic_header(layers/loss_layer.hpp layer.hpp)
classic_header(layers/neuron_layer.hpp layer.hpp)
classic_header(solver_factory.hpp solver.hpp)
foreach(stem conv deconv lrn pooling relu sigmoid softmax tanh)  # As they are without USE_CUDNN.
  classic_header(layers/cudnn_${stem}_layer.hpp layers/${stem}_layer.hpp)
endforeach()

# Before 1.0, five headers had all layers between them.
list(TRANSFORM layers REPLACE ":.*" "")
list(APPEND layers base_conv base_data hdf5_output memory_data loss neuron)
list(TRANSFORM layers REPLACE ".+" "#include \"caffe/layers/\\0_layer.hpp\"\n")
string(JOIN "" text ${layers})
foreach(family common data loss neuron vision)
  file(CONFIGURE OUTPUT ${generated}/caffe/${family}_layers.hpp CONTENT "${text}")
endforeach()
