function reset_all()
% Frees every net and solver.
caffe_('reset_all');
end
