function image = load_image(file)
% Width x height x channels, in BGR order, as singles from 0 to 255, and turned as its EXIF says.
image = single(flip(imread(file), 3));
info = imfinfo(file);
orientation = 1;
if isfield(info, 'Orientation') && ~isempty(info(1).Orientation)
  orientation = info(1).Orientation;
end
% Orientations 5 to 8 store the picture's columns as rows, which is the order wanted here.
if orientation < 5
  image = permute(image, [2, 1, 3]);
end
if any(orientation == [2, 3, 6, 7])
  image = flip(image, 1);
end
if any(orientation == [3, 4, 7, 8])
  image = flip(image, 2);
end
end
