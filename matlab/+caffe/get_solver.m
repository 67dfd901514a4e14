function solver = get_solver(file)
% The same as caffe.Solver.
solver = caffe.Solver(file);
end
