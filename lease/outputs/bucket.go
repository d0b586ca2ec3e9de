package outputs

import (
	"bufio"
	"cmp"
	"context"
	"fmt"
	"io"
	"net/url"
	"path"
	"strings"

	"github.com/minio/minio-go/v7"
	"github.com/minio/minio-go/v7/pkg/credentials"
	"github.com/minio/minio-go/v7/pkg/s3utils"
)

// partSize is the memory that one upload holds. With S3's 10,000 parts it bounds an object at 78 GiB.
const partSize = 8 << 20

// Location says where outputs are kept.
type Location struct {
	// To is a folder, or "s3://bucket/prefix".
	To string
	// Endpoint is the URL of an S3-compatible server; empty is Amazon's. An empty Region is asked of the server.
	Endpoint, Region string
}

// Open returns the store at a location, without touching it. A bucket's
// credentials come from the AWS_* variables, or else ~/.aws/credentials.
func Open(location Location) (Store, error) {
	scheme, rest, isURL := strings.Cut(location.To, "://")
	if !isURL {
		return Folder(location.To), nil
	}
	name, prefix, _ := strings.Cut(rest, "/")
	if scheme != "s3" || s3utils.CheckValidBucketName(name) != nil {
		return nil, fmt.Errorf("outputs cannot go to %q: name a folder, or s3://BUCKET/PREFIX", location.To)
	}
	endpoint, err := url.Parse(cmp.Or(location.Endpoint, "https://s3.amazonaws.com"))
	if err != nil || endpoint.Scheme != "http" && endpoint.Scheme != "https" || strings.Trim(endpoint.Path, "/") != "" {
		return nil, fmt.Errorf("the outputs' endpoint %q is not a URL such as https://s3.example.com", location.Endpoint)
	}
	client, err := minio.New(endpoint.Host, &minio.Options{
		Creds:  credentials.NewChainCredentials([]credentials.Provider{&credentials.EnvAWS{}, &credentials.FileAWSCredentials{}}),
		Secure: endpoint.Scheme == "https", Region: location.Region,
		// The service retries, and tells the tenant that it does.
		MaxRetries: 1,
	})
	if err != nil {
		return nil, fmt.Errorf("the outputs' endpoint: %w", err)
	}
	return &bucket{client: client, name: name, prefix: strings.Trim(prefix, "/")}, nil
}

type bucket struct {
	client       *minio.Client
	name, prefix string
}

func (b *bucket) Put(ctx context.Context, name string, content io.Reader, size int64, reserve func(int64) error) error {
	_, err := b.client.PutObject(ctx, b.name, path.Join(b.prefix, name),
		&reserving{content: bufio.NewReaderSize(content, step+1), reserve: reserve}, size,
		minio.PutObjectOptions{PartSize: partSize, ContentType: "application/octet-stream"})
	return err
}

// reserving hands out bytes once they are reserved. It looks one byte ahead, since
// a client that knows the size would store the object without seeing how content ends.
type reserving struct {
	content *bufio.Reader
	reserve func(int64) error
	// left is what is reserved and not yet read.
	left int
}

func (r *reserving) Read(p []byte) (int, error) {
	if r.left == 0 {
		ahead, err := r.content.Peek(step + 1)
		if err != nil && err != io.EOF { // Only the bare value is a clean end.
			// Wrapped, since the client takes a bare io.ErrUnexpectedEOF for the last part.
			return 0, fmt.Errorf("read the output: %w", err)
		} else if len(ahead) == 0 {
			return 0, io.EOF
		}
		if err := r.reserve(int64(min(len(ahead), step))); err != nil {
			return 0, err
		}
		r.left = min(len(ahead), step)
	}
	n, err := r.content.Read(p[:min(len(p), r.left)])
	r.left -= n
	return n, err
}

func (b *bucket) Open(ctx context.Context, name string) (io.ReadSeekCloser, error) {
	object, err := b.client.GetObject(ctx, b.name, path.Join(b.prefix, name), minio.GetObjectOptions{})
	if err != nil {
		return nil, err
	}
	// Nothing has been asked of the server until now.
	if _, err := object.Stat(); err != nil {
		_ = object.Close()
		return nil, err
	}
	return object, nil
}

func (b *bucket) RemoveAll(ctx context.Context, folder string) error {
	for object := range b.client.ListObjectsIter(ctx, b.name, minio.ListObjectsOptions{Prefix: path.Join(b.prefix, folder) + "/", Recursive: true}) {
		if object.Err != nil {
			return object.Err
		}
		if err := b.client.RemoveObject(ctx, b.name, object.Key, minio.RemoveObjectOptions{}); err != nil {
			return err
		}
	}
	return b.RemoveUnfinished(ctx, folder)
}

func (b *bucket) RemoveUnfinished(ctx context.Context, folder string) (err error) {
	for upload := range b.client.ListIncompleteUploads(ctx, b.name, path.Join(b.prefix, folder)+"/", true) {
		failed := upload.Err
		if failed == nil {
			failed = minio.Core{Client: b.client}.AbortMultipartUpload(ctx, b.name, upload.Key, upload.UploadID)
		}
		switch minio.ToErrorResponse(failed).Code {
		case minio.NoSuchUpload:
		case minio.AccessDenied, minio.NotImplemented: // No later try would do better, and the lease's record must be able to go.
		default:
			err = cmp.Or(err, failed)
		}
	}
	return cmp.Or(err, ctx.Err())
}
