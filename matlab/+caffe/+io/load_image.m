function image = load_image(file)
% Width x height x channels, in BGR order, as singles from 0 to 255.
image = single(permute(flip(imread(file), 3), [2, 1, 3]));
end
